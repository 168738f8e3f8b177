"""The grader: one entry for every kind of problem."""

import asyncio
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Self

from mcts_core.config import GradingConfig
from mcts_core.engine import Tokens
from mcts_core.errors import UserError
from mcts_core.grading.answers import notation
from mcts_core.grading.answers.choice import chosen_options
from mcts_core.grading.answers.extraction import final_answer, whole_statement
from mcts_core.grading.answers.maths import canonical, compare_plainly, without_labels
from mcts_core.grading.answers.words import plain_words, same_words, stated_words
from mcts_core.grading.code.running import Sandbox, run_tests
from mcts_core.grading.pool import WorkerPool
from mcts_core.grading.verdict import Grade, Verdict, verdict_of
from mcts_core.problems.python_code import canonical_code, extract_code
from mcts_core.problems.types import ALL_THAT_APPLY, Problem, Question
from mcts_core.text.thinking import after_thinking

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
        return whole_statement(response) or None
    answer = final_answer(response) if question.kind != "open" else None
    return answer and canonical(answer)


class Grader:
    """Quick cases are settled at once; the others wait for a worker process or a sandbox."""

    def __init__(
        self, config: GradingConfig = GradingConfig(), workers: int = 2, sandbox: Sandbox | None = None
    ) -> None:
        self._sandbox = sandbox
        self._threads = ThreadPoolExecutor(workers, "grader")
        self._pool = WorkerPool(config.seconds, config.function, config.options)
        self._gym_pool = WorkerPool(config.seconds, gym=True)
        self._config, self.gives_rewards = config, config.function is not None
        self._by_algebra = functools.lru_cache(CACHED_RESULTS)(self._compare)
        self._by_tests = functools.lru_cache(CACHED_RESULTS)(self._test)
        self._by_output = functools.lru_cache(CACHED_RESULTS)(self._run)
        if self.gives_rewards:
            self._pool.start_one()  # a function that cannot be imported is found out now

    async def grade(self, problem: Problem, response: str, cut_off: bool = False) -> Verdict:
        return (await self.grade_in_full(problem, response, cut_off)).verdict

    async def grade_in_full(
        self, problem: Problem, response: str, cut_off: bool = False, tokens: Tokens | None = None
    ) -> Grade:
        """The verdict, and the reward if there is one. `tokens` are the response's ids, for a user's grader."""
        result = self._plan(problem, response, cut_off, tokens)
        return self._completed(
            result if isinstance(result, str) else await asyncio.wrap_future(self._threads.submit(result))
        )

    def grade_now(self, problem: Problem, response: str, cut_off: bool = False) -> Verdict:
        """`grade`, blocking. Any thread may call it."""
        return self.grade_now_in_full(problem, response, cut_off).verdict

    def grade_now_in_full(
        self, problem: Problem, response: str, cut_off: bool = False, tokens: Tokens | None = None
    ) -> Grade:
        result = self._plan(problem, response, cut_off, tokens)
        return self._completed(result if isinstance(result, str) else result())

    def _completed(self, result: Verdict | Grade) -> Grade:
        if isinstance(result, Grade):
            return result
        return Grade(result, (self._config.lowest_reward or None) if self.gives_rewards else None)

    def _ask_user(self, problem: Problem, response: str, tokens: Tokens | None) -> Verdict | Grade:
        if (reply := self._pool.reply({"response": response, "problem": asdict(problem), "tokens": tokens})) is None:
            return "timeout"
        if (right := reply["right"]) is None:
            return "no_answer"
        if isinstance(right, bool):
            return Grade(verdict_of(right))
        return Grade(verdict_of(right >= self._config.threshold), right)

    def _ask_gym(self, problem: Problem, answer: str) -> Verdict | Grade:
        if (reply := self._gym_pool.reply({"answer": answer, "gym": problem.columns})) is None:
            return "timeout"
        return Grade(verdict_of(reply["right"] >= self._config.threshold), float(reply["right"]))

    def _plan(
        self, problem: Problem, response: str, cut_off: bool, tokens: Tokens | None
    ) -> Verdict | Callable[[], Verdict | Grade]:
        if cut_off:
            return "cut_off"
        if (answer := after_thinking(response)) is None:
            return "no_answer"
        if self.gives_rewards:
            return functools.partial(self._ask_user, problem, response, tokens)
        response = answer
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
            stated = whole_statement(response)
            return functools.partial(self._ask_gym, problem, stated) if stated else "no_answer"
        if problem.kind in ("open", "custom"):
            raise UserError("a problem without an answer can be graded only by your own grading.function")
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
        right = self._pool.ask({"answer": answer, "gold": gold})
        return "timeout" if right is None else verdict_of(right)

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
        self._threads.shutdown(cancel_futures=True)
        self._pool.close()
        self._gym_pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
