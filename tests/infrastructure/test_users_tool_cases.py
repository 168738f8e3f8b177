"""Rows, calls and rewards as peers write them, with model-labelled results. `cases.json` says what each must give.

A case is `do`ne in one way, which gives some texts. The right result is in `is`, `has`, `lacks`, `order` and `times`.
With `or_refusal` an error or a counted omission is right too, and with `or_malformed`, telling the model so.
"""

import functools
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from flows import load_config
from infra import read_problems
from infra.data import sources
from infra.models import load_prompter
from infra.workbench import Workbench
from mcts_core import Grader, UserError
from mcts_core.config import Source
from tasks.pairs import from_sources
from tests.support.needs import ROOT
from tests.support.runs import lines
from tests.support.templates import Reciter, model_folder

FOLDER = ROOT / "tests/data/users-cases/tools"
CASES = {f"{case['kind']}: {case['name']}": case for case in json.loads((FOLDER / "cases.json").read_text("utf-8"))}


def trained(case, bench, prompter):
    record, dropped = SimpleNamespace(held_out=list), Counter()
    config = bench.config.model_copy(update={"train": load_config("smoke", ["train.objective=sft"]).train})
    run = SimpleNamespace(config=config, prompter=prompter, bench=bench, record=record)
    bundles = list(from_sources(run, [Source(source=case["file"])], case.get("pairs", False), dropped))
    if not any(bundle.size for bundle in bundles):
        raise UserError(f"left out: {dropped}")
    decode = functools.partial(prompter.decode, special=True)

    def own(tokens, observed):
        return decode([token for place, token in enumerate(tokens) if place not in observed])

    good = [(b.prompt + t.prefix, t.tokens, t.observed) for b in bundles for t in b.traces]
    good += [(b.prompt + p.prefix, p.chosen, p.chosen_observed) for b in bundles for p in b.pairs]
    return {
        "scored": "".join(own(*each[1:]) for each in good),
        "rejected": "".join(own(p.rejected, p.rejected_observed) for b in bundles for p in b.pairs),
        "seen": max((decode(before + tokens) for before, tokens, _ in good), key=len),
    }


def played(case, bench, prompter):
    searcher = bench.searcher(Reciter(list(map(prompter.response, case["turns"]))), prompter, bench.config.search.judge)
    tree = bench.wait(searcher.for_training(next(sources.problems(Source(source=case["file"]))), bench.grader, 0))
    made = (call for node in tree.path(tree.final) for call in node.calls)
    return {"calls": [[c.failure] if c.failure else [c.name, c.arguments] for c in made], "verdict": tree.final.verdict}


def observed(case, cli, tmp_path):
    do, file, settings = case["do"], case["file"], list(case.get("settings", ()))
    if "template" in case:
        settings += [f"model={model_folder(case['template'], tmp_path)}", "prompt.max_tokens=8000"]
    if do in ("train", "episode"):
        config = load_config(None, [*settings, "search.strategy=sample", "search.leaves=1"])
        with Workbench(config) as bench:
            return (trained if do == "train" else played)(case, bench, load_prompter(Path(config.model), config.prompt))
    if do == "grade":
        return {"rewards": [row["reward"] for row in lines(cli("grade", file, *settings).out)]}
    if do == "show":
        is_refused = case["kind"] == "developer-role"
        rows = lines(cli("data", "show", file, *settings, code=2 * is_refused).out)
        if is_refused:
            raise UserError("refused")
        return {"prompt": str(rows[case.get("row", 0)]["prompt"])}
    problem = read_problems(file, **case.get("source", {}))[0]
    with Grader() as grader:
        return {"verdict": grader.grade_now(problem, case["response"].replace("{gold}", problem.answer))}


@pytest.mark.parametrize("name", CASES)
def test_a_case(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER)
    case = CASES[name]
    try:
        got = observed(case, cli, tmp_path)
    except UserError:
        assert case.get("or_refusal")
        return
    if case.get("or_malformed") and ["malformed"] in got["calls"]:
        return
    assert {view: got[view] for view in case.get("is", {})} == case.get("is", {})
    for view, text in got.items():
        assert all(part in text for part in case.get("has", {}).get(view, ()))
        assert not any(part in text for part in case.get("lacks", {}).get(view, ()))
        assert all(text.count(part) == times for part, times in case.get("times", {}).get(view, ()))
        places = [text.index(part) for part in case.get("order", {}).get(view, ())]
        assert places == sorted(places)
