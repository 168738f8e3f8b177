"""From a row to a problem."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from mcts_core.config import Source
from mcts_core.config.data import Kind, RowReader
from mcts_core.environment import Message
from mcts_core.errors import UserError
from mcts_core.grading.answers.extraction import ANSWER_PHRASE, final_answer, last_box, without_calculator_notes
from mcts_core.grading.answers.quantities import quantity
from mcts_core.grading.answers.words import is_words
from mcts_core.problems.calls import conversation_with_calls, tools_of, without_calls
from mcts_core.problems.cells import Cells, literal
from mcts_core.problems.code_sets import code_problem, tests_in
from mcts_core.problems.dialogues import Turns, from_cell, parse_dialogue, with_system
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.multiple_choice import from_question, may_have_options, with_options
from mcts_core.problems.schemas import DIALOGUES
from mcts_core.problems.types import Problem, SkippedRow
from mcts_core.text.requests import for_template
from mcts_core.text.thinking import after_thinking

REPLIES = "replies"
_STAND_IN = "standinquestion"
_KINDS = [kind for kind in get_args(Kind) if kind != "gym"]  # such problems come from their source, not from rows
_MISSING = ("#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "NaN")
_PLACEHOLDER = re.compile(
    r"(?:proof|not ?found|n/a|unknown|no answer|see (?:the )?solution|tbd|todo|null|nan|略|(?:证明)?见解[析答])[.。]?"
    r"|\?+|-+",
    re.IGNORECASE,
)


def to_problem(row: Row, source: Source, seed: int = 0, origin: str = "", reader: RowReader = None) -> Problem:
    """With a `reader`, the problem keeps its row, and needs no answer that our graders could use."""
    if reader == "agent":
        return _for_agent(row, source, seed, origin)
    own_grader = bool(reader)
    messages = conversation_with_calls(row)
    plain, worked = without_calls(row, messages) if messages else (row, [])
    try:
        reading = _Reading(plain, source, seed, origin, own_grader)
        problem = reading.for_own_grader() if own_grader else reading.problem()
    except UserError as error:
        raise row.error(str(error)) from None
    if worked and own_grader and not reading.cells.raw("answer"):  # its last words, such as "Done", answer nothing
        problem = replace(problem, kind="custom", answer="")
    if worked or "tools" in row.values:
        problem = replace(problem, tools=tools_of(row), worked=worked)
    is_published = reading.cells.layout.is_published
    comma = r"-?[\d.]+,\d+%?" if row.decimal_comma else r"-?0,\d{3}"
    if problem.kind == "math" and not own_grader and "," in problem.answer and re.fullmatch(comma, problem.answer):
        if is_published:
            raise SkippedRow("the answer may have a decimal comma")
        raise row.error(
            f"the answer `{problem.answer}` may have a decimal comma; write `3.5`, `3500` or, for a list, `3, 5`"
        )
    return problem.identified()


def _for_agent(row: Row, source: Source, seed: int, origin: str) -> Problem:
    """The problem of a row that needs no question either. Its `replies` are a worked episode."""
    try:
        problem = to_problem(row, source, seed, origin, "grader")
    except (UserError, SkippedRow):
        if "question" in source.columns:
            raise
        # The other columns, such as the answer, are read beside a question that stands in.
        asking = replace(row, values=row.values | {_STAND_IN: "?"})
        mapped = source.model_copy(update={"columns": source.columns | {"question": _STAND_IN}})
        problem = to_problem(asking, mapped, seed, origin, "grader")
        if not (problem.tests or Cells(asking, mapped, only_prompt=True).raw("answer")):  # as from a column `steps`
            problem = replace(problem, kind="custom", answer="", solution="")
        problem = replace(problem, question="", id="" if problem.id == problem.key else problem.id).identified()
    given = next((value for name, value in row.original.items() if column_key(name) == REPLIES), None)
    replies = given or []
    with suppress(UserError):
        replies = literal(replies) if isinstance(replies, str) else replies  # from a table's cell
    if not (isinstance(replies, list) and all(isinstance(reply, str | dict) for reply in replies)):
        raise row.error(f"`{REPLIES}` must be a list, with a text or a message for each turn of the model")
    try:
        worked = for_template([{"role": "assistant"} | _as_message(reply) for reply in replies])
    except UserError as error:
        raise row.error(f"in `{REPLIES}`, {error}") from None
    return replace(problem, worked=worked)


def _as_message(reply: str | Message) -> Message:
    return {"content": reply} if isinstance(reply, str) else reply


def columns_used(row: Row, source: Source, own_grader: bool = False) -> dict[str, str]:
    """The role of each column that `to_problem` reads, by its key."""
    used: dict[str, str] = {}
    with suppress(UserError, SkippedRow):
        reading = _Reading(row, source, 0, "", own_grader)
        used = reading.cells.used
        reading.cells.column("tools", "tools")
        reading.problem()
    return used


class _Reading:
    def __init__(self, row: Row, source: Source, seed: int, origin: str, own_grader: bool) -> None:
        prompt, is_mapped = row.values.get("prompt"), source.columns.keys() & {"question", "context", "choices"}
        self.is_verbatim = own_grader and bool(prompt) and not is_mapped
        """Whether the model sees the row's `prompt` as it stands, and no other column, as it would in TRL."""
        if "question" not in source.columns and prompt and (own_grader or isinstance(prompt, list)):
            source = source.model_copy(update={"columns": source.columns | {"question": "prompt"}})
        self.cells = cells = Cells(row, source, self.is_verbatim)
        self.index_from, self.seed = source.index_from, seed
        stated = str(cells.column("kind", "kind")).strip().lower()
        self.kind: Kind | None = source.kind or next((kind for kind in _KINDS if kind == stated), cells.layout.kind)
        question, self.reply, earlier = self._conversation()
        facets: dict[str, Any] = {role: cells.text(role) for role in ("id", "group", "subject", "level")}
        self.asked = {"question": question, "origin": origin, **facets}
        self.asked["earlier"] = tuple(
            (turn["role"], turn["content"]) for turn in earlier if turn["content"] or self.is_verbatim
        )

    def _conversation(self) -> tuple[str, str, Turns]:
        """The question, its reply and the turns before it. It is a dialogue's last, or a rated one's first."""
        cells, reply, place = self.cells, "", 0
        asked, is_prompt = from_cell(cells.raw("question")), cells.layout.columns["question"] == "prompt"
        is_rated = cells.layout.kind == "open" and not is_prompt
        turns = (
            parse_dialogue(asked)
            if isinstance(asked, list) or (cells.layout.kind == "open" and not self.is_verbatim)
            else None
        )
        if turns:
            turns = self._as_written(turns) if self.is_verbatim else turns
            places = [place for place, turn in enumerate(turns) if turn["role"] == "user"] or [len(turns)]
            place = places[0 if is_rated else -1]
            question, *rest = [turn["content"] for turn in turns[place:]] or [""]
            if isinstance(asked, list) and rest and (is_prompt or (not is_rated and turns[-1]["role"] != "assistant")):
                raise SkippedRow("the prompt does not end with a user's message")
            reply = next((turn["content"] for turn in reversed(turns[place:]) if turn["role"] == "assistant"), "")
        else:
            question, own = cells.text("question"), cells.original("question")
            question = own if self.is_verbatim and question and isinstance(own, str) else question
        # An environment may write the whole task into an empty message.
        if not (question or (self.is_verbatim and turns and place < len(turns))):
            raise UserError("the question is empty")
        pictures = (cells.row.original.get(name) for name in ("image", "images"))
        has_picture = any(each and not isinstance(each, str) for each in pictures)  # a text may name a container's
        if has_picture or ("<image>" in question and cells.values.get("images")):
            raise SkippedRow("the question is about an image")
        beside = {name: cells.column(name, "earlier turns") for name in ("system", "systemprompt", "history")}
        earlier = with_system(beside, [*(turns or [])[:place], {"role": "user", "content": question}])[:-1]
        if not self.is_verbatim:
            question = "\n".join(filter(None, [f"{cells.text('context')} {question}".strip(), cells.text("detail")]))
        return question, reply, earlier

    def _as_written(self, turns: Turns) -> Turns:
        """With each message's own text, spaces and line ends included."""
        given = self.cells.original("question")
        texts = [turn.get("content") for turn in given] if isinstance(given, list) else [None] * len(turns)
        return [
            turn | {"content": text} if isinstance(text, str) else turn for turn, text in zip(turns, texts, strict=True)
        ]

    def for_own_grader(self) -> Problem:
        cells, problem = self.cells, None
        with suppress(UserError, SkippedRow):
            problem = self.problem()
        is_rewritten = problem and (problem.choices or problem.question != self.asked["question"])
        if problem is None or problem.kind == "open" or (self.is_verbatim and is_rewritten):
            solution = cells.text("solution") or self.reply
            problem = Problem(kind="custom", answer=self._plain_answer(), solution=solution, **self.asked)
        row = to_jsonable_python(
            cells.row.columnar or cells.row.original, bytes_mode="hex", inf_nan_mode="null", fallback=str
        )
        return replace(problem.uninstructed(), columns=row)

    def _plain_answer(self) -> str:
        return "" if isinstance(self.cells.raw("answer"), list | dict) else self.cells.text("answer")

    def _wordings(self) -> list[str]:
        """A list of answers in words gives the wordings that are accepted. A list of numbers is one answer."""
        listed = self.cells.raw("answer")
        if isinstance(listed, str) and re.fullmatch(r"""(?s)\[\s*["'].*["']\s*\]""", listed.strip()):
            with suppress(UserError):
                listed = literal(listed)
        if self.kind not in (None, "text") or not isinstance(listed, list):
            return []
        wordings = [item.strip() for item in listed if isinstance(item, str) and item.strip()]
        has_words = self.kind == "text" or any(
            is_words(text.lstrip("0123456789 ")) and not quantity(text) for text in wordings
        )
        return wordings if has_words else []

    def problem(self) -> Problem:
        cells, kind = self.cells, self.kind
        if cells.text("validity").lower() not in ("", "yes", "true"):
            raise SkippedRow("the set marks the problem as not valid")
        is_bare_dialogue = cells.layout.columns["question"] in DIALOGUES and not (self.reply or cells.raw("answer"))
        if kind in ("open", "custom") or (kind is None and is_bare_dialogue):
            answer = self._plain_answer() if kind == "custom" else ""
            return Problem(kind=kind or "open", answer=answer, solution=cells.text("solution"), **self.asked)
        if kind == "code" or (kind is None and (cells.raw("tests") or tests_in(cells.raw("answer")))):
            return code_problem(Problem(**self.asked), cells)
        answer, solution = cells.text("answer"), without_calculator_notes(cells.text("solution") or self.reply)
        if cells.layout.columns.get("answer") == "rewardmodel.groundtruth" and answer.startswith('["'):
            answer = ", ".join(map(str, literal(answer)))
        if cells.layout.is_published and not (answer or solution):
            raise SkippedRow("there is no answer")
        if kind in (None, "choice") and may_have_options(answer, cells):
            given = Problem(answer=answer, solution=solution, **self.asked)
            if found := with_options(given, cells, self.index_from, self.seed):
                return found
        if wordings := self._wordings():
            return Problem(
                kind="text", answer=wordings[0], aliases=tuple(wordings[1:]), solution=solution, **self.asked
            )
        stated, solution = _final(answer, solution)
        problem = Problem(kind=kind or "math", answer=stated, solution=solution, **self.asked)
        if kind in (None, "choice") and stated != answer and (found := from_question(problem)):
            return found
        if kind == "choice":
            raise UserError("multiple choice needs 2 to 10 options, and this row has none")
        is_text = kind is None and not stated[:1].isdigit() and is_words(stated) and "\\boxed" not in solution
        return replace(problem, kind="text") if is_text else problem


def _final(answer: str, solution: str) -> tuple[str, str]:
    """The final answer and the worked solution, whichever of the two columns holds them."""
    if "print(" in answer and re.search(r"^[ \t]*+print\(", answer, re.MULTILINE):
        raise SkippedRow("the answer is a program, whose result is not given")
    if answer in _MISSING:
        raise UserError(f"the answer is missing: it reads {answer}")
    if (
        "####" in answer
        or ANSWER_PHRASE.search(answer)
        or "\\boxed" in answer
        or len(re.findall(r"\b[a-z]{3,} ", answer)) > 7
    ):
        answer, solution = "", solution or without_calculator_notes(answer)
    worked, hashes, stated = solution.rpartition("####")
    in_words = "\n" not in stated.strip() and not re.search(r"\d", stated) and is_words(stated.strip())
    is_heading = hashes and in_words and (last_box(worked) or ANSWER_PHRASE.search(worked))
    if hashes and "\n" not in stated.strip() and not answer and not is_heading:
        answer, solution = stated.strip(), worked.strip()
    elif not answer and solution:
        ending = (after_thinking(worked if is_heading else solution) or "").rpartition("<|end_of_thought|>")[2]
        if box := last_box(ending):
            answer = (ANSWER_PHRASE.search(ending, box[0]) and final_answer(ending)) or box[1]
        elif ANSWER_PHRASE.search(ending) or len(ending.split()) == 1:
            answer = final_answer(ending) or ""
        else:
            raise SkippedRow("the solution states no final answer")
    if _PLACEHOLDER.fullmatch(answer):
        raise SkippedRow("the answer is a placeholder, such as `proof`")
    if not answer:
        raise UserError(
            "there is no answer; map it with columns={answer: NAME}, set kind=open for open-ended prompts, or give "
            "your own grading.function"
        )
    return answer, "" if solution == answer else solution
