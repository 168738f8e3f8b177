"""Evaluate: answer a set of problems with a round's model, grade the answers, and store every prediction."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, cast, get_args

from infra.machine.progress import progress
from infra.run import Run
from infra.runs.manifest import Details, Manifest, evaluation_stage
from infra.runs.record import RunRecord, find_run, open_round
from infra.runs.writing.fingerprints import circumstances, differences, evaluation_settings, same_circumstances
from infra.store.journal import Journal
from mcts_core import records
from mcts_core.config import EvalMode, JudgeConfig
from mcts_core.config.history import as_first_released
from mcts_core.engine import for_each
from mcts_core.evaluation.decoding import Decoded, decode
from mcts_core.evaluation.promotion import forgets
from mcts_core.evaluation.summary import Prediction, change_between, describe_score, summarise
from mcts_core.grading.grader import Grader
from mcts_core.problems.splits import GUARD, VALIDATION
from mcts_core.problems.types import Problem
from mcts_core.seeds import derive_seed, fingerprint
from mcts_core.text.prompts import with_choices

log = logging.getLogger("mcts_dpo")
JUDGED_MODES = ("best_of_n", "search")
Answerer = Callable[[Problem], Awaitable[Prediction]]


def _wanted(run: Run, test: bool) -> list[tuple[str, EvalMode]]:
    """The sets to evaluate on, each with a way of decoding."""
    modes: list[EvalMode] = ["greedy", *(mode for mode in run.config.eval.modes if mode != "greedy")]
    wanted: list[tuple[str, EvalMode]] = [(name, "greedy") for name in (GUARD, VALIDATION) if name in run.record.sets]
    return wanted + [(name, mode) for name in run.record.test_sets for mode in modes if test]


def wanted_stages(run: Run, number: int, test: bool) -> list[str]:
    """The names under which a round's evaluations are stored."""
    if run.record.get(number, "train") and run.record.trained_by(number).details.get("reward"):
        return []  # a reward model answers nothing
    return [_identify(run, name, mode)[0] for name, mode in _wanted(run, test)]


def evaluate(run: Run, number: int, test: bool) -> None:
    """Evaluate a round's model on the validation set, and with `test` on the test sets too."""
    if wanted_stages(run, number, test):
        for name, mode in _wanted(run, test):
            evaluate_set(run, number, name, mode)


def _identify(
    run: Run, name: str, mode: EvalMode, problems: Sequence[Problem] | None = None
) -> tuple[str, dict[str, Any]]:
    """The stage's name and settings. All but a run's own greedy evaluations carry their settings in the name."""
    kinds = {problem.kind for problem in problems} if problems else run.record.summary(0, "prepare")["kinds"][name]
    judged = mode in JUDGED_MODES or "open" in kinds
    settings, stage = (
        run.writer.plugins.stamp(evaluation_settings(run.config, mode, judged)),
        evaluation_stage(name, mode),
    )
    if mode == "greedy" and not problems:
        return stage, settings
    judge = settings.get("eval.judge.model")
    trained = open_round(judge) if judge and find_run(judge) else None
    content = [records.dump(problem).decode() for problem in problems or ()]
    content += [json.dumps(run.writer.plugins.stamp({"data.test": [each.model_dump()]})) for each in run.extra_sources]
    return f"{stage}-{fingerprint(as_first_released(settings), content, trained and trained[1])[:8]}", settings


def evaluate_set(
    run: Run, number: int, name: str, mode: EvalMode, problems: Sequence[Problem] | None = None, exactly: bool = False
) -> Manifest:
    """Evaluate a round's model on one of the run's frozen sets, or on the given problems, unless that is done.

    With `exactly`, a stored result stands only if it was made in the same precision and by the same engine.
    """
    stage, settings = _identify(run, name, mode, problems)
    details: Details = {"set": name, "mode": mode}
    if exactly and (done := run.record.get(number, stage)) and not same_circumstances(run.record, done, run.config):
        variant = fingerprint(stage, settings, circumstances(run.config, number, stage))[:8]
        stage, details["mode"] = f"{evaluation_stage(name, mode)}-{variant}", f"{mode}-{variant}"
    if done := run.record.get(number, stage):
        return done
    problems, config = problems or list(run.record.problems(name)), run.config
    judge = _judge_for(config.eval.judge, problems) if "eval.judge.kind" in settings else JudgeConfig()

    def answerer() -> Answerer:
        run.try_environments(lambda: problems)
        engine, seed = run.engine(number), derive_seed(config.seed, "eval")
        tasks = {run.task(problem.origin) for problem in problems}
        searchers = {task.name: task.searcher(engine, judge) for task in tasks}
        graders = {task.name: task.bench.grader for task in tasks}

        async def answer(problem: Problem) -> Prediction:
            task = run.task(problem.origin).name
            async with searchers[task].episodes_of(problem, seed) as episodes:
                decoded = await decode(episodes, mode, searchers[task], config.eval, seed)
                return await _graded(problem, decoded, graders[task], task)  # while its episodes' folders are there

        return answer

    return _grade_all(run, number, stage, settings, details, problems, answerer)


def regrade(run: Run, parent: RunRecord, old: Manifest) -> bool:
    """Grade a parent's stored answers with this run's grader. False if this run would have answered otherwise."""
    name, mode = old.details["set"], cast(EvalMode, old.details["mode"])
    if name not in run.record.sets or mode not in get_args(EvalMode) or run.config.in_any_task("environment.is_set"):
        return False
    if not all(key.startswith("grading.") for key in differences(parent, old, run.config)):
        return False
    stored = {prediction.problem: prediction.decoded for prediction in parent.predictions(old.round, old.stage)}
    graders = {task.name: task.bench.grader for task in run.tasks}

    async def recall(problem: Problem) -> Prediction:
        task = run.task(problem.origin).name
        return await _graded(problem, stored[problem.key], graders[task], task)

    stage, settings = _identify(run, name, mode)
    if not run.record.get(old.round, stage):
        _grade_all(
            run,
            old.round,
            stage,
            settings,
            {"set": name, "mode": mode},
            list(run.record.problems(name)),
            lambda: recall,
        )
    return True


def _grade_all(
    run: Run,
    number: int,
    stage: str,
    settings: dict[str, Any],
    details: Details,
    problems: Sequence[Problem],
    answerer: Callable[[], Answerer],
) -> Manifest:
    """Get a graded prediction for each problem that has none yet, and commit them all as the stage.

    `answerer` is called only if there is something left to answer, since it may load a model.
    """
    label = f"Round {number}: {details['set']}" + (f" ({details['mode']})" if details["mode"] != "greedy" else "")
    started, settings = time.time(), run.writer.plugins.stamp(settings)

    inputs = [run.record.require(0, "prepare"), run.record.require(number, "train")]
    fingerprints = {manifest.name: manifest.fingerprint for manifest in inputs}
    journal = Journal(run.record.store, run.writer.partial_folder(number, stage, settings, fingerprints))
    finished = journal.finished()
    todo = [(place, problem) for place, problem in enumerate(problems) if str(place) not in finished]
    if todo:
        answer = answerer()
        with progress(label, len(problems), len(finished)) as bar, run.bench.timing() as span:

            async def predict(item: tuple[int, Problem]) -> None:
                place, problem = item
                prediction = await answer(problem)
                await asyncio.to_thread(journal.add, str(place), records.dump(prediction))
                bar.advance()

            run.bench.wait(for_each(todo, predict, run.bench.problems_in_flight))
        details = details | {"busy": [span]}
    earlier = time.time() - started
    with run.writer.draft(number, stage, inputs, settings) as draft:
        predictions = [records.load(Prediction, record) for record in journal.records(map(str, range(len(problems))))]
        records.write_lines(draft.output / "predictions.jsonl", predictions)
        change = _change(run, number, predictions) if stage == evaluation_stage(VALIDATION) else {}
        change |= _forgetting(run, number, predictions) if stage == evaluation_stage(GUARD) else {}
        manifest = run.writer.commit(draft, summarise(predictions) | change, details, earlier)
    log.info("%s: %s on %d problems", label, describe_score(manifest.summary), manifest.summary["n"])
    return manifest


async def _graded(problem: Problem, decoded: Decoded, grader: Grader, task: str) -> Prediction:
    """The prediction that a problem's responses make, with their grades."""
    responses = [] if problem.kind == "open" else decoded.responses
    grades = await grader.grade_group(problem, [response.written for response in responses])
    asked = with_choices(problem.without_labels()) or json.dumps(problem.columns, ensure_ascii=False)
    verdicts = [grade.verdict for grade in grades]
    made = Prediction(problem.key, asked, problem.answer, decoded, verdicts, problem.subject, problem.level)
    made = replace(made, origin=problem.origin, task=task)
    if not grades:
        return made
    picked, rewards = grades[decoded.pick], [grade.reward for grade in grades]
    several = rewards if len(rewards) > 1 and any(reward is not None for reward in rewards) else []
    return replace(made, reward=picked.reward, parts=dict(picked.parts), cause=picked.cause, rewards=several)


def _change(run: Run, number: int, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """The change on validation since the best earlier round, problem by problem, so that a slow decline shows too."""
    scores = {earlier: score for earlier, score in run.record.validation_scores().items() if earlier < number}
    if not scores:
        return {}
    best = max(scores, key=scores.__getitem__)
    before = run.record.predictions(best, evaluation_stage(VALIDATION))
    return {"change": asdict(change_between(before, predictions)) | {"since": best}}


def _forgetting(run: Run, number: int, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """`worse_than`, if the guard set is significantly worse than with the best round so far, or than with round 0.

    The second finds a decline that is too slow to show from one best round to the next.
    """
    stage = evaluation_stage(GUARD)
    for earlier in (run.record.best(up_to=number - 1) or 0, 0) if number else ():
        if run.record.get(earlier, stage) and forgets(run.record.predictions(earlier, stage), predictions):
            return {"worse_than": earlier}
    return {}


def _judge_for(judge: JudgeConfig, problems: Sequence[Problem]) -> JudgeConfig:
    """The judge, or its stand-in for prompts that have no right answer."""
    stand_in = judge.definition.on_open_prompts
    open_ended = all(problem.kind == "open" for problem in problems)
    return judge.model_copy(update={"kind": stand_in}) if stand_in and open_ended else judge
