import runpy
import sys

import pytest

from flows.recipes.configuring import load_config, recipe_names
from infra.data import sources
from mcts_core.errors import UserError
from tests.support.needs import ROOT
from tests.support.runs import command


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_loads_names_known_data_and_survives_the_store(recipe):
    config = load_config(recipe)
    assert not any(map(sources.local_file, config.data.train + config.data.test))
    assert load_config(None, [], config.model_dump(mode="json")) == config


def test_overrides():
    given = ["train.learning_rate=1e-5", "data.train.count=9", "data.test=a b.csv", "prompt.template=Q: {question}"]
    config = load_config("smoke", [*given, "search.top_k=null", "eval.modes=[sample, search]", "prompt.instruction="])
    assert (config.train.learning_rate, config.data.train[0].count, config.data.test[0].source) == (1e-5, 9, "a b.csv")
    assert (config.prompt.template, config.search.top_k, config.eval.modes) == (
        "Q: {question}",
        None,
        ["sample", "search"],
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.dept=3", "did you mean search.depth"),
        ("beta=1", "did you mean train.beta"),
        ("rounds=-1", "rounds: should be greater"),
        ("train.objective=dop", "one of tree, sft"),
        ("train.beta=.nan", "finite"),
        ("trainer.offload_optimizer=true", "needs trainer.zero"),
        ("tracking.uri=https://me:hunter2@host", "holds a password"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message) as error:
        load_config("smoke", [override])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_builds_on_a_recipe(tmp_path, encoding):
    (file := tmp_path / "mine.yaml").write_bytes("base: smoke\r\nsearch: {depth: 5}  # café\r\n".encode(encoding))
    assert load_config(str(file)) == load_config("smoke", ["search.depth=5"])


def test_a_repeated_key_is_refused(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("model: a\ntrain: {beta: 1}\ntrain: {epochs: 2}\n")
    with pytest.raises(UserError, match="line 3: `train` is given twice"):
        load_config(str(file))


def test_recipes_are_listed_and_a_config_shows_only_what_its_methods_read(cli):
    first, _, rest = cli("recipes").out.partition("for experiments")
    assert "real-problems" in first and "paper-maths" not in first and "paper-maths" in rest and "puct, cdpo" in rest
    shown = cli("config", "grpo", "train.beta=5", "search.temperature=0.5").out.splitlines()
    assert {"* search.temperature=0.5", "  train.ratio_clip=0.2"} <= {*shown}
    assert not any("search.iterations" in line for line in shown)
    assert [line[:29] for line in shown if "train.beta" in line] == ["# train.beta changes nothing "]


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"]()


def test_aliases_may_repeat_a_value_but_not_multiply_it(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("base: smoke\nsearch: {depth: &n 5, breadth: *n}\n")
    assert load_config(str(file)).search.breadth == 5
    levels = [f"    a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 8)]
    file.write_text("\n".join(["base: smoke", "grading:", "  options:", "    a0: &a0 x", *levels]))
    with pytest.raises(UserError, match="aliases stand for over 1 MB"):
        load_config(str(file))


def test_documented_names_are_found_in_a_new_process():
    code = "import infra, mcts_core; print(infra.sandbox.Bubblewrap.__name__, mcts_core.Searcher.__name__)"
    assert command("-c", code, program=sys.executable).stdout == "Bubblewrap Searcher\n"
