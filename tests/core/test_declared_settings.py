"""A user's method that declares its own class of settings."""

import pytest

from flows.recipes.configuring import config_for_run, load_config
from mcts_core import Problem, UserError
from mcts_core.config import Config
from mcts_core.config.methods import own_settings
from mcts_core.config.readers import CHOOSERS
from mcts_core.learning.row_loss import RowLoss
from tests.support.scripted import ScriptedEngine, search

METHODS = """
from pydantic import PositiveInt
from mcts_core import Objective
from mcts_core.config.search import LeafSettings
from mcts_core.learning.objectives import dpo
from mcts_core.search.strategies.strategy import Strategy

class Sharp(dpo.Settings):
    beta: float = 2.0
    gamma: PositiveInt = 3

sharp = Objective(dpo.loss, needs_reference=True, settings=Sharp)

class Few(LeafSettings):
    leaves: int = 2
    passes: int = 1

async def grow(tree, expander):
    await expander.finish(tree, tree.root, [1.0] * expander.config.passes)

few = Strategy(grow, Few)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "methods.py").write_text(METHODS)
    return tmp_path / "methods.py"


def test_its_defaults_hold_unless_the_user_sets_others(file):
    chosen = ["model=tiny", f"train.objective={file}:sharp", f"search.strategy={file}:few"]
    config = load_config(None, chosen)
    assert (config.train.beta, config.search.leaves) == (2, 2)
    assert load_config(None, [*chosen, "train.beta=0.1"]).train.beta == 0.1


def test_a_run_keeps_what_it_began_with_and_a_fork_takes_its_new_methods_defaults(file):
    def header(*settings):
        config = load_config("smoke", settings).model_dump(mode="json")
        return {"config": config, "implied": Config.defaults(), "recipes": {}}

    sharp = f"train.objective={file}:sharp"
    assert config_for_run(header(sharp, "train.beta=0.1"), "smoke", [sharp])[0].train.beta == 0.1
    assert config_for_run(header(), None, [sharp])[0].train.beta == 2
    assert config_for_run(header("train.beta=0.5"), None, [sharp])[0].train.beta == 0.5


def test_the_settings_that_it_adds_are_given_as_options(file, prompter):
    def read(*settings):
        return RowLoss(load_config("smoke", [f"train.objective={file}:sharp", *settings]).train).config.gamma

    assert (read(), read("train.options.gamma=5")) == (3, 5)
    with pytest.raises(UserError, match="gamma"):
        read("train.options.gamma=-1")
    engine = ScriptedEngine(prompter, {"": ["a$", "b$", "c$"]})
    assert (
        len(search(engine, Problem(question="?", answer="1"), strategy=f"{file}:few", options={"passes": 3}).leaves())
        == 3
    )


def test_none_of_our_own_methods_has_a_default_that_another_hides():
    defaults = Config.defaults()
    for chooser, table in CHOOSERS.items():
        section = chooser.rpartition(".")[0]
        for declared in own_settings(table).values():
            own = {f"{section}.{name}": value for name, value in declared().model_dump(mode="json").items()}
            assert all(defaults.get(key, value) == value for key, value in own.items() if key != chooser)
