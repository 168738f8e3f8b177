"""Evaluate: answer a set of problems with a round's model, grade the answers, and store every prediction."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from infra.progress import progress
from infra.runs.record import Manifest, evaluation_stage, find_run, open_round
from infra.runs.run import Run
from infra.runs.settings import evaluation_settings
from mcts_core import records
from mcts_core.config import JudgeConfig
from mcts_core.config.history import as_first_released
from mcts_core.config.method import EvalMode
from mcts_core.engine import for_each, together
from mcts_core.evaluation.decoding import decode
from mcts_core.evaluation.statistics import paired_difference
from mcts_core.evaluation.summary import Prediction, summarise
from mcts_core.problems.splits import VALIDATION
from mcts_core.problems.types import Problem
from mcts_core.prompts import with_choices
from mcts_core.seeds import derive_seed, fingerprint

log = logging.getLogger("mcts_dpo")


def _wanted(run: Run, test: bool) -> list[tuple[str, EvalMode]]:
    modes: list[EvalMode] = ["greedy", *(mode for mode in run.config.eval.modes if mode != "greedy")]
    wanted: list[tuple[str, EvalMode]] = [(VALIDATION, "greedy")] if VALIDATION in run.sets else []
    return wanted + [(name, mode) for name in run.test_sets for mode in modes if test]


def is_evaluated(run: Run, number: int, test: bool) -> bool:
    if run.weights(number).details.get("reward"):  # a reward model answers nothing
        return True
    return all(run.get(number, _identify(run, name, mode)[0]) for name, mode in _wanted(run, test))


def evaluate(run: Run, number: int, test: bool) -> None:
    """Validation, and with `test` the test sets too."""
    if not is_evaluated(run, number, test):
        for name, mode in _wanted(run, test):
            evaluate_set(run, number, name, mode)


def _identify(
    run: Run, name: str, mode: EvalMode, problems: Sequence[Problem] | None = None
) -> tuple[str, dict[str, Any]]:
    """The stage's name and settings. All but a run's own greedy evaluations carry their settings in the name."""
    kinds = {problem.kind for problem in problems} if problems else run.summary(0, "prepare")["kinds"][name]
    judged = mode in ("best_of_n", "search") or "open" in kinds
    settings, stage = run.plugins.stamp(evaluation_settings(run.config, mode, judged)), evaluation_stage(name, mode)
    if mode == "greedy" and not problems:
        return stage, settings
    judge = run.config.eval.judge.model or ""
    trained = open_round(judge) if judged and judge and find_run(judge) else None
    content = [records.dump(problem).decode() for problem in problems or ()]
    return f"{stage}-{fingerprint(as_first_released(settings), content, trained and trained[1])[:8]}", settings


def evaluate_set(
    run: Run, number: int, name: str, mode: EvalMode, problems: Sequence[Problem] | None = None
) -> Manifest:
    """One of the run's frozen sets, or the given problems."""
    stage, settings = _identify(run, name, mode, problems)
    if done := run.get(number, stage):
        return done
    problems = problems or list(run.problems(name))
    label = f"Round {number}: {name}" + (f" ({mode})" if mode != "greedy" else "")
    with run.draft(number, stage, [run.require(0, "prepare"), run.require(number, "train")], settings) as draft:
        journal, finished = draft.journal, draft.journal.finished()
        if todo := [item for item in enumerate(problems) if str(item[0]) not in finished]:
            config, grader = run.config, run.bench.grader
            judge = (
                _judge_for(config.eval.judge, problems)
                if "eval.judge.kind" in settings
                else JudgeConfig(kind="outcome")
            )
            searcher = run.bench.searcher(run.engine(number), run.prompter, judge)
            with progress(label, len(problems), len(finished)) as bar:

                async def predict(item: tuple[int, Problem]) -> None:
                    place, problem = item
                    question = problem.without_labels()
                    decoded = await decode(question, mode, searcher, config.eval, derive_seed(config.seed, "eval"))
                    graded = [] if problem.kind == "open" else decoded.responses
                    grades = await together(grader.grade_in_full(problem, r.text, r.cut_off) for r in graded)
                    prediction = Prediction(
                        problem.key,
                        with_choices(question),
                        problem.answer,
                        decoded,
                        [grade.verdict for grade in grades],
                        problem.subject,
                        problem.level,
                        grades[decoded.pick].reward if grades else None,
                    )
                    await asyncio.to_thread(journal.add, str(place), records.dump(prediction))
                    bar.advance()

                run.bench.wait(for_each(todo, predict, config.engine.problems_in_flight))
        predictions = [records.load(Prediction, record) for record in journal.records(map(str, range(len(problems))))]
        records.write_lines(draft.output / "predictions.jsonl", predictions)
        change = _change(run, number, predictions) if stage == evaluation_stage(VALIDATION) else {}
        manifest = draft.commit(summarise(predictions) | change, {"set": name, "mode": mode})
    log.info("%s: %s on %d problems", label, describe_score(manifest.summary), manifest.summary["n"])
    return manifest


def _change(run: Run, number: int, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Against the best of the earlier rounds, problem by problem, so that a slow decline shows too."""
    scores = {earlier: score for earlier, score in run.validation_scores().items() if earlier < number}
    if not scores:
        return {}
    best = max(scores, key=scores.__getitem__)
    before = run.predictions(best, evaluation_stage(VALIDATION))
    difference = paired_difference([p.earned for p in before], [p.earned for p in predictions])
    return {"change": asdict(difference) | {"since": best}}


def _judge_for(judge: JudgeConfig, problems: Sequence[Problem]) -> JudgeConfig:
    """An open-ended response is not right or wrong, so the policy grades it instead."""
    open_ended = all(problem.kind == "open" for problem in problems)
    return judge.model_copy(update={"kind": "graded"}) if open_ended and judge.kind == "self" else judge


def describe_score(summary: dict[str, Any]) -> str:
    if "accuracy" in summary:
        return f"{summary['accuracy']:.1%} ({100 * summary['low']:.1f} to {100 * summary['high']:.1f})"
    return "judge's mean score {judge_score:.2f} ({low:.2f} to {high:.2f}), not an accuracy".format(**summary)
