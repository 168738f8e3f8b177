"""`status`, `eval`, `compare`, `report` and `export`."""

import json
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TextIO

from cyclopts import Parameter

from flows.cli.arguments import AsJson, Model, Overwrite, RoundAddress, RunAddress, Settings, Trust
from flows.publishing.summary import describe_live, print_status, print_table
from infra import models
from infra.data import sources
from infra.machine.home import home
from infra.run import Run
from infra.runs.manifest import stage_name
from infra.runs.record import RunRecord, find_run, open_round
from infra.runs.trust import GRADING, SERVING, config_of
from infra.runs.views.compare import compare as compare_rounds
from infra.runs.views.compare import describe_difference, verdict
from infra.runs.views.history import is_running
from infra.runs.views.status import INTERVAL_SECONDS, live_figures
from infra.runs.views.status import status as run_status
from infra.runs.writing.fingerprints import refuse_changes
from infra.store import disk
from mcts_core.config import Config, EvalMode, Source, apply_overrides, validate
from mcts_core.errors import UserError
from mcts_core.evaluation.summary import describe_score
from mcts_core.problems.splits import TEST, VALIDATION
from mcts_core.seeds import fingerprint
from tasks.evaluate import evaluate_set
from tasks.judge_check import judge_auc
from tasks.prepare import load, prepare, tell_tasks_apart
from tasks.train import train

log = logging.getLogger("mcts_dpo")


def _follow(record: RunRecord, output: TextIO) -> None:
    shown: list[str] = []
    while is_running(record):
        done = set(record.manifests)
        record.refresh()
        ended = [f"Round {m.round} {m.stage} is done" for name, m in record.manifests.items() if name not in done]
        before, shown = shown, [describe_live(entry) for entry in live_figures(record)]
        for line in (*ended, *(line for line in shown if line not in before)):
            print(line, file=output, flush=True)
        time.sleep(INTERVAL_SECONDS)
    record.refresh()


def status(address: RunAddress, /, *, as_json: AsJson = False, follow: bool = False) -> None:
    """
    Args:
        follow: First show the running stage's figures as they come, until the run ends.
    """
    record = RunRecord.existing(address)
    if follow:
        _follow(record, sys.stderr if as_json else sys.stdout)
    state = run_status(record)
    if as_json:
        print(json.dumps(state, indent=1))
        return
    print_status(state)
    for entry in state["rounds"]:
        for warning in entry["warnings"]:
            log.warning("Round %d: %s", entry["round"], warning)


@contextmanager
def _evaluating(target: str, out: str | None, config: Config, trust: bool) -> Iterator[tuple[Run, int]]:
    """A model that is not part of a run becomes round 0 of a new one, which stores its predictions."""
    if find_run(target):
        if out:
            raise UserError("a run stores its own predictions; --out is for other models")
        record, number = open_round(target)
        with Run(record.address, config, trusted=trust) as run, run.writer.holding(stage_name(number, "evaluate")):
            refuse_changes(run.record, config, lambda manifest: manifest.stage == "prepare" or manifest.is_evaluation)
            yield run, number
        return
    # A folder's weights may be replaced, and predictions of the old ones must not be taken for the new ones'.
    folder = models.local_model(config.model)
    weights = folder and models.weights_fingerprint(folder)
    identity = fingerprint(config.model_dump(mode="json", include={"model", "prompt", "data", "tiny"}), weights)
    with Run(out or str(home() / "evals" / identity), config) as run, run.writer.advancing():
        prepare(run)
        train(run, 0)
        yield run, 0


def evaluate(
    target: Model,
    /,
    *,
    sets: Annotated[Sequence[str], Parameter(name="--set")] = (),
    modes: Annotated[Sequence[EvalMode], Parameter(name="--mode")] = (),
    judge: str | None = None,
    out: str | None = None,
    as_json: AsJson = False,
    trust: Trust = False,
    settings: Settings,
) -> None:
    """
    Args:
        sets: A frozen set's name, a data source, or {source: FILE, grading: {...}}; repeat for several. By default,
            the run's test sets.
        modes: Repeat for several. `sample` gives majority vote and pass@k.
        judge: Instead, measure eval.judge's AUC on this file's rows of question, response and correct.
        out: For a model: where to store predictions. By default, under $MCTS_DPO_HOME.
    """
    uses = [*GRADING, *SERVING, "eval.judge.kind", *(["search.strategy"] if "search" in modes else [])]
    config, found = config_of(target, settings, uses, trust), find_run(target)
    frozen = found[0].sets if found else {}
    given = sources.expand([_source(text, config) for text in sets if text not in frozen])
    loaded = load(config, given, "test")
    if config.in_any_task("environment.reads_rows") or any(source.environment for source in given):
        tell_tasks_apart(config, [], loaded)
    extra = [(entry.name, entry.problems) for entry in loaded]
    if len(dict(extra)) < len(extra):
        extra = [(f"{name}-{place}", problems) for place, (name, problems) in enumerate(extra, 1)]
    with _evaluating(target, out, config, trust) as (run, number):
        run.extra_sources = [source for source in given if source.own_settings]
        if judge:
            area = judge_auc(run, number, Source(source=judge))
            text = "AUC {mean:.3f} ({low:.3f} to {high:.3f}) on {n} solutions; {unjudged} were too long".format(**area)
            print(json.dumps(area) if as_json else text)
            return
        own = (
            [name for name in sets if name in frozen]
            if sets
            else run.record.test_sets or [*{VALIDATION} & {*run.record.sets}]
        )
        # A file that happens to be called test.jsonl is not the run's test set.
        wanted = [(name, None) for name in own] + [
            (f"given-{n}" if n.startswith((TEST, VALIDATION)) else n, p) for n, p in extra
        ]
        if not wanted:
            raise UserError("there is nothing to evaluate on; name a source with --set")
        results = {
            f"{name}/{mode}": evaluate_set(run, number, name, mode, problems, exactly=True).summary
            for name, problems in wanted
            for mode in modes or ["greedy"]
        }
    log.info("Predictions are in %s/rounds/%04d", run.record.address, number)
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        header = ["set/mode", "score (95% interval)", "problems", "tokens", "length", "cut off"]
        print_table([header, *(row for name, summary in results.items() for row in _evaluation_rows(name, summary))])


def _source(text: str, config: Config) -> Source:
    """The source that `--set` names: as a YAML mapping, or by its address, with any settings that the run gives it."""
    if text.lstrip().startswith("{"):
        return validate(Source, apply_overrides({}, [f"set={text}"])["set"], "--set ")
    known = next((source for source in config.data.sources if source.source == text and source.own_settings), None)
    return known.model_copy(update={"count": None, "proportion": None}) if known else Source(source=text)


def _evaluation_rows(name: str, summary: dict[str, Any]) -> Iterator[list[str]]:
    costs = [str(summary["tokens"]), f"{summary['length']:.0f}", f"{summary['cut_off_rate']:.1%}"]
    yield [name.replace("/sample", "/majority vote"), describe_score(summary), str(summary["n"]), *costs]
    for part, label in (
        ("by_source", "source "),
        ("pass_at", "pass@"),
        ("by_subject", "subject "),
        ("by_level", "level "),
    ):
        for key, figures in summary.get(part, {}).items():
            yield [f"  {label}{key}", describe_score(figures), str(figures["n"])]
    if area := summary.get("judge_auc"):
        yield ["  judge's AUC", "{mean:.3f} ({low:.3f} to {high:.3f})".format(**area)]


def compare(
    a: RoundAddress,
    b: RoundAddress,
    /,
    *,
    on: Annotated[str | None, Parameter(name="--set")] = None,
    as_json: AsJson = False,
) -> None:
    """
    Args:
        on: By default, the first test set that both were evaluated on, else validation.
    """
    result = compare_rounds(open_round(a), open_round(b), on)
    if as_json:
        print(json.dumps(result, indent=1))
        return
    sides = [
        [
            key.upper(),
            f"{side['run']}@{side['round']}",
            describe_score(side["eval"]),
            str(side["search_tokens"]),
            str(side["eval"]["tokens"]),
        ]
        for key in "ab"
        for side in [result[key]]
    ]
    print_table([["", "round", result["set"], "tokens in search", "tokens in evaluation"], *sides])
    change = result["difference"]
    print(f"B - A: {describe_difference(change, result['measure'])}, p = {change['p_value']:.2g}")
    print(f"B won {change['won']} and lost {change['lost']} of {change['n']} problems")
    print(verdict(("A", "B"), change, result["measure"], result["set"]))
    if result["settings"]:
        print_table(
            [["setting", "A", "B"], *([key, *map(json.dumps, pair)] for key, pair in result["settings"].items())]
        )


def report(
    address: RunAddress, other: str | None = None, /, *, out: str = "report.html", overwrite: Overwrite = False
) -> None:
    """
    Args:
        other: A second run, to set beside it.
        out: The file to write. By default, report.html. An earlier report is replaced.
    """
    from tasks.report import is_report, render_report

    runs = [RunRecord.existing(each) for each in (address, other) if each]
    with disk.new_file(Path(out), overwrite or is_report(Path(out))) as page:
        page.write_text(render_report(*runs), encoding="utf-8")
    print(out)
