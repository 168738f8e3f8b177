"""Reading preference pairs from rows, as text."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mcts_core.config import Source
from mcts_core.environment import Message
from mcts_core.problems.calls import as_messages, cell, plain_messages, tools_of
from mcts_core.problems.dialogues import Turns, from_cell, parse_dialogue, with_system
from mcts_core.problems.files import Row, column_key
from mcts_core.problems.types import SkippedRow

STEP_BREAK = "\n\n"
# The parts of a pair's question, in their order. Those of `_OTHERWISE` count only where there is no other.
_ASKING = ("context", "prompt", "instruction", "question", "input")
_OTHERWISE = ("query", "problem")
_DIALOGUES = ("prompt", "conversations", "messages", "context")
_RANKINGS = ("betterresponseid", "label", "preference", "winner")
_LIKE_A_QUESTION = re.compile(r"(?: [^ ]*+){3}|[?=+]|[^\x00-\x7f]")
# What each known column of a pair's row holds.
ROLES = {
    **dict.fromkeys((*_DIALOGUES, *_ASKING, *_OTHERWISE, "system", "systemprompt", "history"), "prompt"),
    **dict.fromkeys(("response0", "response1", "saferresponseid", *_RANKINGS), "responses"),
    **{name: name for name in ("chosen", "rejected")},
    "initialreasonsteps": "earlier steps",
    "labelsmoothing": "smoothing",
    "tools": "tools",
    **dict.fromkeys(("chosenfinished", "rejectedfinished"), "ending"),
}


@dataclass(frozen=True, slots=True)
class TextPair:
    """A preference pair as it was read from a row, before it is encoded."""

    prompt: str | list[Message]
    """What is asked. Text is used as it stands, and messages go through the chat template."""
    chosen: str
    rejected: str
    before: tuple[str, ...] = ()
    """The steps of the reply that come before both sides."""
    finished: tuple[bool, bool] = (True, True)
    """Whether the chosen side ends the reply, and whether the rejected side does."""
    smoothing: float = 0.0
    """The chance that the preference is wrong."""
    tools: str = ""
    """The row's tools, as JSON."""
    turns: tuple[list[Message], ...] = ()
    """In place of the two texts, where tools are called: the messages that both sides begin with, and each side's."""


def user_turn(text: Any) -> Turns:
    """A dialogue of one message, in which the user says `text`."""
    return [{"role": "user", "content": str(text)}]


def holds_pairs(row: Row) -> bool:
    """Whether the row has the columns of a pair."""
    return {"chosen", "rejected"} <= row.values.keys() or {"prompt", "response0", "response1"} <= row.values.keys()


def with_or_without_prompts(rows: Iterable[Row]) -> Iterator[Row]:
    """Pass the rows on, and raise an error if some pairs state their prompt and others do not.

    A pair's prompt may be implicit in its two texts, but not in a file whose other pairs state theirs.
    """
    first: dict[bool, Row] = {}
    for row in rows:
        chosen = row.values.get("chosen")
        if isinstance(chosen, str) and not parse_dialogue(chosen):
            first.setdefault(any(ROLES.get(name) == "prompt" for name in row.values), row)
        if len(first) == 2:
            raise first[False].error("the pair's question is missing, though other rows have one")
        yield row


def read_pairs(row: Row, source: Source) -> list[TextPair]:
    """The pairs in one row: PRM800K's rated steps, two ranked responses, or a `chosen` and a `rejected`."""
    values = row.values
    if isinstance(values.get("label"), dict) and isinstance(values.get("question"), dict):
        try:
            return list(_rated_steps(values["question"]["problem"], values["label"]["steps"]))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise row.error("the row does not follow PRM800K's schema") from None
    if {"prompt", "response0", "response1"} <= values.keys():
        ranking = "saferresponseid" if source.prefer == "safe" else next(filter(values.get, _RANKINGS), _RANKINGS[0])
        best = values.get(ranking, "0" if source.prefer == "helpful" else None)
        if best not in ("0", "1"):
            raise row.error(f"preferring the {source.prefer} response needs a column {ranking} of 0 or 1")
        sides = [str(values[f"response{index}"] or "") for index in (int(best), 1 - int(best))]
        return [TextPair(with_system(values, _context(row, source) or user_turn("")), sides[0], sides[1])]
    if not {"chosen", "rejected"} <= values.keys():
        raise row.error(f"pairs need the columns chosen and rejected; this row has {sorted(values)}")
    pair = _with_calls(row) or _chosen_and_rejected(row, source)
    tools = tools_of(row)
    if isinstance(pair.prompt, str) and tools not in ("", "[]"):
        raise SkippedRow("a pair has tools, and a plain prompt that cannot offer them")
    return [replace(pair, smoothing=_smoothing(row), tools=tools)]


def _with_calls(row: Row) -> TextPair | None:
    """The row's pair if a tool is called before it or in it, and else None."""

    def turns(value: Any, role: str) -> list[Any]:
        if isinstance(value, list):
            return value
        return [value if isinstance(value, dict) else {"role": role, "content": value}]

    given: Any = next(filter(None, (cell(row, name) for name in (*_DIALOGUES, "question", "instruction"))), [])
    context = turns(given, "user")
    sides = [turns(cell(row, side), "assistant") for side in ("chosen", "rejected")]
    # A side holds the whole dialogue, or goes on from the prompt.
    wholes = [side if any(_is_question(turn) for turn in side) else context + side for side in sides]
    found = [as_messages(whole, bool(row.values.get("tools"))) for whole in wholes]
    if not any(found):
        return None
    good, bad = (messages or plain_messages(whole) for messages, whole in zip(found, wholes, strict=True))
    parted = next((place for place, (a, b) in enumerate(zip(good, bad, strict=False)) if a != b), len(good))
    asked = max((place + 1 for place, turn in enumerate(good[:parted]) if turn["role"] == "user"), default=0)
    rests = good[parted:], bad[parted:]
    if not asked or not all(
        rest and rest[0]["role"] == "assistant" and not any(map(_is_question, rest)) for rest in rests
    ):
        raise SkippedRow("the two dialogues do not part at a reply to their last question")
    return TextPair(with_system(row.values, good[:asked]), "", "", turns=(good[asked:parted], *rests))


def _is_question(turn: Any) -> bool:
    """Whether the turn is the user's."""
    return isinstance(turn, dict) and (turn.get("role") or turn.get("from")) in ("user", "human")


def _smoothing(row: Row) -> float:
    """The row's `label_smoothing`, or 0 if it has none."""
    with suppress(ValueError, TypeError):
        smoothing = float(row.values.get("labelsmoothing") or 0)
        if 0 <= smoothing <= 0.5:
            return smoothing
    raise row.error("label_smoothing must be a number from 0 to 0.5")


def _context(row: Row, source: Source) -> Turns | None:
    """What the row says was asked, as turns."""
    values = row.values
    if mapped := source.columns.get("question"):
        asked = values.get(column_key(mapped))
        if not asked:
            raise row.error(f"the column `{mapped}` is missing or empty")
        return parse_dialogue(asked) or user_turn(asked)
    turns = next(filter(None, (parse_dialogue(values.get(name)) for name in _DIALOGUES)), None)
    if turns:
        return turns[:-1] if len(turns) > 1 and turns[-1]["role"] == "assistant" else turns
    texts = {name: text for name, text in values.items() if isinstance(text, str) and text}
    names = _ASKING if texts.keys() & _ASKING[1:] else (_ASKING[0], *_OTHERWISE)
    parts = dict.fromkeys(texts[name] for name in names if name in texts)
    own = [part for part in parts if not any(part != whole and part in whole for whole in parts)]
    return user_turn(STEP_BREAK.join(own)) if own else None


def _begun(values: dict[str, Any], *sides: str) -> tuple[str, ...]:
    """What is already written of the reply: Step-DPO's earlier steps, or a last turn of the prompt's."""
    if steps := values.get("initialreasonsteps"):
        return tuple(f"{str(step).rstrip()}\n" for step in steps) if isinstance(steps, list) else (str(steps),)
    *earlier, last = parse_dialogue(values.get("prompt")) or user_turn("")
    is_prefill = earlier and last["role"] == "assistant" and last["content"] not in map(str.strip, sides)
    return (last["content"],) if is_prefill and last["content"] else ()


def _chosen_and_rejected(row: Row, source: Source) -> TextPair:
    """The pair of a row whose `chosen` and `rejected` are both dialogues or both text, with no tool calls."""
    values = row.values
    context = _context(row, source)
    prompt, chosen, rejected = (values.get(name) for name in ("prompt", "chosen", "rejected"))
    good, bad = parse_dialogue(chosen), parse_dialogue(rejected)
    if good and bad:
        if good[:-1] != bad[:-1] or {good[-1]["role"], bad[-1]["role"]} != {"assistant"}:
            raise SkippedRow("the two dialogues differ before their last reply")
        # The sides hold the whole dialogue, or go on from the prompt with a reply.
        shared = good[:-1]
        turns = shared if shared and shared[0]["role"] != "assistant" else (context or []) + shared
        if not turns:
            raise row.error("the pair has no prompt")
        opening = context[:1] if context and context[0]["role"] == "system" != turns[0]["role"] else []
        return TextPair(with_system(values, opening + turns), good[-1]["content"], bad[-1]["content"])
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise row.error("chosen and rejected must both be text, or both be chat messages")
    is_step = "initialreasonsteps" in values  # Step-DPO's sides are single steps
    before = _begun(values, chosen, rejected)
    first, second = (
        str(values.get(f"{side}finished", not is_step)).lower() != "false" for side in ("chosen", "rejected")
    )
    is_transcript = isinstance(from_cell(prompt), str) and parse_dialogue(prompt)
    is_whole = is_transcript or context == user_turn(prompt)
    if context and (is_step or source.columns or not is_whole or with_system(values, context) != context):
        return TextPair(with_system(values, context), chosen, rejected, before, (first, second))
    if not prompt:  # the prompt is implicit: what both sides begin with, up to a space
        if values.keys() & {"prompt", "system", *_ASKING[1:], *_OTHERWISE}:
            raise row.error("the pair's question is missing or empty")
        unknown = [name for name, value in values.items() if name not in ROLES and _LIKE_A_QUESTION.search(str(value))]
        if unknown:
            raise row.error(f"the pair has no prompt; if `{unknown[0]}` is it, set columns={{question: {unknown[0]}}}")
        prompt = os.path.commonprefix([chosen, rejected]).rpartition(" ")[0]  # noqa: RUF071
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not isinstance(prompt, str) or not prompt:
        raise row.error("the pair has no prompt")
    return TextPair(prompt, chosen, rejected, finished=(first, second))


def _rated_steps(problem: str, steps: list[dict[str, Any]]) -> Iterator[TextPair]:
    """The pairs of a PRM800K row: at each step, the one taken (or one rated right) against each one rated wrong."""
    before: tuple[str, ...] = ()
    for step in steps:
        rated = step["completions"] or []
        written = (step.get("humancompletion") or {}).get("text")
        taken = rated[int(step["chosencompletion"])] if step["chosencompletion"] is not None else None
        good = [c["text"] for c in [*filter(None, [taken]), *rated] if c["rating"] == "1"] + [*filter(None, [written])]
        for bad in (c["text"] for c in rated if c["rating"] == "-1" and good):
            ended = ("# Answer" in good[0], "# Answer" in bad)
            chosen, rejected = (
                text if end else text + STEP_BREAK for text, end in zip((good[0], bad), ended, strict=True)
            )
            yield TextPair(user_turn(problem), chosen, rejected, before, ended)
        text = taken["text"] if taken else written
        if not text:
            return
        before += (text + STEP_BREAK,)
