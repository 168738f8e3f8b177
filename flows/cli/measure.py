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
from infra.runs.resolving import model_of
from infra.runs.trust import GRADING, SERVING, config_of
from infra.runs.views.compare import compare as compare_rounds
from infra.runs.views.export import export_pairs
from infra.runs.views.status import INTERVAL_SECONDS, is_running, live_figures
from infra.runs.views.status import status as run_status
from infra.runs.writing.fingerprints import refuse_changes
from infra.store import disk
from mcts_core.config import Config, EvalMode, Source
from mcts_core.errors import UserError
from mcts_core.problems.situations import situated
from mcts_core.problems.splits import TEST, VALIDATION
from mcts_core.seeds import fingerprint
from tasks.evaluate import describe_score, evaluate_set
from tasks.judge_check import judge_auc
from tasks.prepare import prepare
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
        sets: A frozen set's name or a data source; repeat for several. By default, the run's test sets.
        modes: Repeat for several. `sample` gives majority vote and pass@k.
        judge: Instead, measure eval.judge's AUC on this file's rows of question, response and correct.
        out: For a model: where to store predictions. By default, under $MCTS_DPO_HOME.
    """
    uses = [*GRADING, *SERVING, "eval.judge.kind", *(["search.strategy"] if "search" in modes else [])]
    config, found = config_of(target, settings, uses, trust), find_run(target)
    own_grader = config.keeps_rows
    frozen = found[0].sets if found else {}
    given = sources.expand([Source(source=name) for name in sets if name not in frozen])
    extra = [
        (sources.source_name(source), list(sources.problems(source, "test", own_grader=own_grader))) for source in given
    ]
    if config.environment.factory:
        extra = [(name, situated([problems], config.data.task_columns)[0]) for name, problems in extra]
    if len(dict(extra)) < len(extra):
        extra = [(f"{name}-{place}", problems) for place, (name, problems) in enumerate(extra, 1)]
    with _evaluating(target, out, config, trust) as (run, number):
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


def _evaluation_rows(name: str, summary: dict[str, Any]) -> Iterator[list[str]]:
    costs = [str(summary["tokens"]), f"{summary['length']:.0f}", f"{summary['cut_off_rate']:.1%}"]
    yield [name.replace("/sample", "/majority vote"), describe_score(summary), str(summary["n"]), *costs]
    for part, label in (("pass_at", "pass@"), ("by_subject", "subject "), ("by_level", "level ")):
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
    units = {"accuracy": (100, 2, " points"), "reward": (1, 3, " in mean reward"), "judge_score": (1, 2, "")}
    change, (scale, digits, unit) = result["difference"], units[result["measure"]]
    mean, low, high = (f"{scale * change[key]:+.{digits}f}" for key in ("mean", "low", "high"))
    print(f"B - A: {mean}{unit} (95% interval {low} to {high}), p = {change['p_value']:.2g}")
    print(f"B won {change['won']} and lost {change['lost']} of {change['n']} problems")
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


def export(
    address: RoundAddress,
    /,
    *,
    pairs: str | None = None,
    model: str | None = None,
    steps: bool = False,
    overwrite: Overwrite = False,
    trust: Trust = False,
    settings: Settings,
) -> None:
    """
    Args:
        pairs: Write prompt, chosen and rejected to this file as JSON Lines, as TRL reads them.
        model: Write the model to this folder, which from_pretrained loads.
        steps: Write each side as the step that it is, for train.data. TRL would take a step for a whole answer.
    """
    if not (pairs or model):
        raise UserError("say what to export: --pairs FILE or --model DIR")
    if not (found := find_run(address)):
        raise UserError(f"there is no run in {address}")
    if model:
        disk.require_no_files(Path(model))
    if pairs:
        count = 0
        with disk.new_file(Path(pairs), overwrite) as file, file.open("w", encoding="utf-8") as lines:
            for row in export_pairs(*found, settings, steps, trust):
                print(json.dumps(row, ensure_ascii=False), file=lines)
                count += 1
        plain_file = Path(pairs).is_file() and not Path(pairs).is_symlink()
        print(f"Wrote {count} pairs to {pairs}", file=sys.stdout if plain_file else sys.stderr)
    if model:
        record, number = open_round(address)
        disk.copy_folder(model_of(record, number, trust), Path(model))
        print(f"Wrote the model of round {number} to {model}")
