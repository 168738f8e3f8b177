"""The grader: one entry for every kind of problem."""

import asyncio
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Self

from mcts_core.config import GradingConfig
from mcts_core.config.data import JUDGE
from mcts_core.errors import UserError
from mcts_core.grading.answers import notation
from mcts_core.grading.answers.choice import chosen_options
from mcts_core.grading.answers.extraction import final_answer
from mcts_core.grading.answers.maths import canonical, compare_plainly, without_labels
from mcts_core.grading.answers.statement import readings
from mcts_core.grading.answers.words import plain_words, same_words, stated_words
from mcts_core.grading.code.running import Sandbox, run_tests
from mcts_core.grading.pool import WorkerPool
from mcts_core.grading.rewards import Rewarder
from mcts_core.grading.rubric import Chat
from mcts_core.grading.verdict import UNGRADED, Grade, Verdict, Written, verdict_for, verdict_of
from mcts_core.problems.python_code import canonical_code, extract_code
from mcts_core.problems.types import ALL_THAT_APPLY, Problem, Question
from mcts_core.text.thinking import after_thinking

SECONDS = 5  # for our own graders, without `grading.seconds`
CACHED_RESULTS = 1 << 16
TESTS_A_TIME_LIMIT = 200


def stated_answer(question: Question, response: str) -> str | None:
    """A response's answer in the form in which votes are counted. It needs no label."""
    if not (response := after_thinking(response) or ""):
        return None
    if question.kind == "choice":
        several = question.instruction == ALL_THAT_APPLY
        letters = chosen_options(response, question.choices, several)
        return "".join(sorted(letters)) if letters and (several or len(letters) == 1) else None
    if question.kind in ("code", "program"):
        return canonical_code(extract_code(response))
    if question.kind == "text":
        return plain_words(stated_words(response) or "") or None
    if question.kind == "gym":
        return next(iter(readings(response)), None)
    answer = final_answer(response) if question.kind != "open" else None
    return answer and canonical(answer)


class Grader:
    """Quick cases are settled at once; the others wait for a worker process, a sandbox or a judge."""

    def __init__(
        self,
        config: GradingConfig = GradingConfig(),
        workers: int = 2,
        sandbox: Sandbox | None = None,
        chat: Chat | None = None,
    ) -> None:
        self._config, self._sandbox, self._seconds = config, sandbox, config.seconds or SECONDS
        self._threads = ThreadPoolExecutor(workers, "grader")
        self._pool, self._gym_pool = WorkerPool(), WorkerPool(gym=True)
        self._by_algebra = functools.lru_cache(CACHED_RESULTS)(self._compare)
        self._by_tests = functools.lru_cache(CACHED_RESULTS)(self._test)
        self._by_output = functools.lru_cache(CACHED_RESULTS)(self._run)
        self._rewarder = Rewarder(config, chat) if config.functions else None
        self.gives_rewards = self._rewarder is not None
        self.knows_top_reward = not self.gives_rewards or config.threshold is not None

    def knows_top_reward_of(self, environment_scores: bool) -> bool:
        return self._config.threshold is not None if environment_scores else self.knows_top_reward

    def check(self, problems: Iterable[Problem], has_environments: bool = False) -> None:
        """Raise `UserError` if a user's function has a parameter that one of these problems cannot fill."""
        if self._rewarder:
            self._rewarder.check(problems, has_environments)

    async def grade(self, problem: Problem, response: str, cut_off: bool = False) -> Verdict:
        [grade] = await self.grade_group(problem, [Written(response, cut_off)])
        return grade.verdict

    def grade_now(self, problem: Problem, response: str, cut_off: bool = False) -> Verdict:
        """`grade`, blocking. Any thread may call it."""
        return self.grade_group_now(problem, [Written(response, cut_off)])[0].verdict

    async def grade_group(self, problem: Problem, group: Sequence[Written]) -> list[Grade]:
        """Verdicts and rewards for responses to one problem. A function for TRL gets them in one call."""
        graded = [await asyncio.wrap_future(job) for job in self._start(problem, group)]
        return self._completed(group, graded)

    def grade_group_now(self, problem: Problem, group: Sequence[Written]) -> list[Grade]:
        return self._completed(group, [job.result() for job in self._start(problem, group)])

    def _without_grading(self, response: Written) -> Grade | None:
        """The grade of a response that goes to no grader. A user's reward gets unfinished ones too, as in TRL."""
        if response.lost_to:
            return Grade("unscored", cause=response.lost_to)
        is_for_user = self._rewarder or (response.episode and response.episode.reward_name)
        had_no_room = response.cut_off and not (response.text or response.tokens)  # as its prompt is too long
        if is_for_user and self._config.cut_off == "graded" and not had_no_room:
            return None
        if response.cut_off:
            return Grade("cut_off")
        return Grade("no_answer") if after_thinking(response.text) is None else None

    def _start(self, problem: Problem, group: Sequence[Written]) -> list[Future[list[Grade]]]:
        """Jobs whose results, joined, are the grades of the responses that have an answer."""
        answered = [response for response in group if not self._without_grading(response)]
        if self._rewarder:
            return [self._rewarder.submit(problem, answered)] if answered else []
        return [
            self._job(self._by_environment(response) or self._plan(problem, after_thinking(response.text) or ""))
            for response in answered
        ]

    def _by_environment(self, response: Written) -> Verdict | Grade | None:
        if not (response.episode and response.episode.reward_name):
            return None
        if (reward := response.episode.reward) is None:
            return Grade("unscored", cause="no reward applies")
        if isinstance(reward, bool):
            return Grade(verdict_of(reward), None, response.episode.parts)
        return Grade(verdict_for(reward, self._config.threshold), reward, response.episode.parts)

    def _job(self, plan: Verdict | Grade | Callable[[], Verdict | Grade]) -> Future[list[Grade]]:
        def work() -> list[Grade]:
            result = plan() if callable(plan) else plan
            return [Grade(result) if isinstance(result, str) else result]

        if callable(plan):
            return self._threads.submit(work)
        settled = Future[list[Grade]]()
        settled.set_result(work())
        return settled

    def _completed(self, group: Sequence[Written], graded: list[list[Grade]]) -> list[Grade]:
        config, found = self._config, chain.from_iterable(graded)
        # One function may turn out to give verdicts, and then a 0 here must not make them a mean reward.
        is_number = config.lowest_reward or config.weights or config.functions[1:] or JUDGE in config.functions
        lowest = config.lowest_reward if (self.gives_rewards and is_number) or config.lowest_reward else None
        grades = [settled or next(found) for settled in map(self._without_grading, group)]
        return [Grade(grade.verdict, lowest) if grade.verdict in UNGRADED else grade for grade in grades]

    def _ask_gym(self, problem: Problem, answers: list[str]) -> Verdict | Grade:
        """Its rewards run from 0 to 1. A later reading of the answer counts only if it is fully right."""
        rewards = []
        for answer in answers:
            if (reply := self._gym_pool.ask({"answer": answer, "gym": problem.columns}, self._seconds)) is None:
                return "timeout"
            rewards.append(float(reply["right"]))
            if rewards[-1] == 1:
                break
        reward, threshold = 1.0 if 1 in rewards else rewards[0], self._config.threshold
        return Grade(verdict_for(reward, 1 if threshold is None else threshold), reward)

    def _plan(self, problem: Problem, response: str) -> Verdict | Callable[[], Verdict | Grade]:
        if problem.kind == "choice":
            letters = chosen_options(response, problem.choices, several=len(problem.answer) > 1)
            return verdict_of(letters == set(problem.answer)) if letters else "no_answer"
        if problem.kind == "math":
            return self._plan_maths(response, problem.answer)
        if problem.kind == "text":
            stated = stated_words(response)
            right = stated and any(same_words(stated, wording) for wording in (problem.answer, *problem.aliases))
            return verdict_of(bool(right)) if stated else "no_answer"
        if problem.kind == "gym":
            answers = readings(response)
            return functools.partial(self._ask_gym, problem, answers) if answers else "no_answer"
        if problem.kind in ("open", "custom"):
            raise UserError(
                "a problem without an answer can be graded only by grading.function, by get_reward, or by an agent "
                "that returns a reward"
            )
        program = extract_code(response, script=True)
        if not program.strip():
            return "no_answer"
        if problem.kind == "code":
            return lambda: self._by_tests(extract_code(response), program, problem.setup, problem.tests)
        return lambda: self._by_output(program, problem.answer)

    def _plan_maths(self, response: str, gold: str) -> Verdict | Callable[[], Verdict]:
        if (answer := final_answer(response)) is None:
            return "no_answer"
        answer, gold = without_labels(answer, notation.plain(gold))
        plainly = compare_plainly(answer, gold)
        return (lambda: self._by_algebra(answer, gold)) if plainly is None else verdict_of(plainly)

    def _compare(self, answer: str, gold: str) -> Verdict:
        reply = self._pool.ask({"answer": answer, "gold": gold}, self._seconds)
        return "timeout" if reply is None else verdict_of(bool(reply["right"]))

    def _test(self, code: str, program: str, setup: str, tests: tuple[str, ...]) -> Verdict:
        batches = math.ceil(len(tests) / TESTS_A_TIME_LIMIT)
        seconds = batches * self._config.sandbox.seconds if batches > 1 else None
        return run_tests(self._require_sandbox(), code, setup, tests, seconds, program)

    def _run(self, code: str, gold: str) -> Verdict:
        execution = self._require_sandbox().run(code)
        if execution.status != "ok":
            return "timeout" if execution.status == "timeout" else "wrong"
        result = self._plan_maths(execution.output.strip().rpartition("\n")[2], gold)
        return result if isinstance(result, str) else result()

    def _require_sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise UserError("grading code needs a sandbox; pass one to Grader")
        return self._sandbox

    def close(self) -> None:
        if self._rewarder:
            self._rewarder.close()
            self._rewarder = None
        self._threads.shutdown(cancel_futures=True)
        self._pool.close()
        self._gym_pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
