"""Given training data: instruction sets and preference pairs, from rows to bundles of token ids."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mcts_core.config import Source
from mcts_core.engine import Tokens
from mcts_core.learning.examples import Bundle, Pair, Trace, shared_length
from mcts_core.problems.dialogues import Turns, parse_dialogue
from mcts_core.problems.files import Row
from mcts_core.problems.parsing import SkippedRow, to_problem
from mcts_core.problems.types import Problem
from mcts_core.prompts import Prompter
from mcts_core.seeds import fingerprint
from mcts_core.thinking import fit_to

GIVEN_COLUMNS = frozenset({"chosen", "rejected", "response0", "response1", "completion", "messages", "plaintext"})
STEP_BREAK = "\n\n"
MAX_BUNDLE_PAIRS = 16  # a bundle is never split between rows, so this bounds a row's size


@dataclass(frozen=True, slots=True)
class TextPair:
    """A plain `prompt` is used as it stands; turns go through the template. `before` holds the earlier steps."""

    prompt: str | Turns
    chosen: str
    rejected: str
    before: tuple[str, ...] = ()
    finished: tuple[bool, bool] = (True, True)


def _user(text: Any) -> Turns:
    return [{"role": "user", "content": str(text)}]


def read_pairs(row: Row, source: Source) -> list[TextPair]:
    values = row.values
    if isinstance(values.get("label"), dict) and isinstance(values.get("question"), dict):
        try:
            return list(_rated_steps(values["question"]["problem"], values["label"]["steps"]))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise row.error("the row does not follow PRM800K's schema") from None
    if {"prompt", "response0", "response1"} <= values.keys():
        ranking = "saferresponseid" if source.prefer == "safe" else "betterresponseid"
        best = values.get(ranking, "0" if source.prefer == "helpful" else None)
        if best not in ("0", "1"):
            raise row.error(f"preferring the {source.prefer} response needs a column {ranking} of 0 or 1")
        sides = [str(values[f"response{index}"] or "") for index in (int(best), 1 - int(best))]
        return [TextPair(_user(values["prompt"]), sides[0], sides[1])]
    if not {"chosen", "rejected"} <= values.keys():
        raise row.error(f"pairs need the columns chosen and rejected; this row has {sorted(values)}")
    return [_chosen_and_rejected(row)]


def _chosen_and_rejected(row: Row) -> TextPair:
    prompt, chosen, rejected = (row.values.get(name) for name in ("prompt", "chosen", "rejected"))
    good, bad = parse_dialogue(chosen), parse_dialogue(rejected)
    if good and bad:
        if good[:-1] != bad[:-1] or {good[-1]["role"], bad[-1]["role"]} != {"assistant"}:
            raise SkippedRow("the two dialogues differ before their last reply")
        context = good[:-1] or parse_dialogue(prompt) or (_user(prompt) if prompt else None)
        if not context:
            raise row.error("the pair has no prompt")
        return TextPair(context, good[-1]["content"], bad[-1]["content"])
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise row.error("chosen and rejected must both be text, or both be chat messages")
    if isinstance(prompt, list) and (turns := parse_dialogue(prompt)):
        return TextPair(turns, chosen, rejected)
    if not prompt and row.values.get("question"):
        return TextPair(_user(row.values["question"]), chosen, rejected)
    if not prompt:  # the prompt is implicit: what both sides begin with, up to a space
        prompt = os.path.commonprefix([chosen, rejected]).rpartition(" ")[0]  # noqa: RUF071
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not isinstance(prompt, str) or not prompt:
        raise row.error("the pair has no prompt")
    ended = (row.values.get("chosenfinished") is not False, row.values.get("rejectedfinished") is not False)
    return TextPair(prompt, chosen, rejected, finished=ended)


def _rated_steps(problem: str, steps: list[dict[str, Any]]) -> Iterator[TextPair]:
    """At each step of PRM800K, the step that was taken (or one rated right) against each one rated wrong."""
    before: tuple[str, ...] = ()
    for step in steps:
        rated, written = step["completions"] or [], (step.get("humancompletion") or {}).get("text")
        taken = rated[int(step["chosencompletion"])] if step["chosencompletion"] is not None else None
        good = [c["text"] for c in [*filter(None, [taken]), *rated] if c["rating"] == "1"] + [*filter(None, [written])]
        for bad in (c["text"] for c in rated if c["rating"] == "-1" and good):
            ended = ("# Answer" in good[0], "# Answer" in bad)
            chosen, rejected = (text + STEP_BREAK * (not end) for text, end in zip((good[0], bad), ended, strict=True))
            yield TextPair(_user(problem), chosen, rejected, before, ended)
        if not (text := taken["text"] if taken else written):
            return
        before += (text + STEP_BREAK,)


def encode_pairs(pairs: list[TextPair], prompter: Prompter, dropped: Counter[str]) -> Iterator[Bundle]:
    """Pairs that share one prompt. Each part is encoded by itself, so both sides get the same prompt ids."""
    if not pairs:
        dropped["no rated pair"] += 1
        return
    text = pairs[0].prompt
    prompt = prompter.begin(text) if isinstance(text, str) else prompter.conversation(text)
    kept, context = [], text if isinstance(text, str) else prompter.generation_prompt
    for pair in pairs:
        before, sides = list(pair.before), [pair.chosen, pair.rejected]
        if before:
            before[0] = fit_to(context, before[0])
        else:  # what follows a plain prompt may be thinking that was never closed, as in our own exports
            sides = [fit_to(context, side, close=not isinstance(text, str)) for side in sides]
        prefix = [token for step in before for token in prompter.encode(step)]
        chosen, rejected = map(prompter.response, sides, pair.finished)
        if chosen == rejected or not chosen or not rejected:
            dropped["tie"] += 1
        elif len(prompt) + len(prefix) + max(len(chosen), len(rejected)) > prompter.config.max_tokens:
            dropped["too_long"] += 1
        else:
            kept.append(Pair(prefix, chosen, rejected))
    for start in range(0, len(kept), MAX_BUNDLE_PAIRS):
        yield Bundle(fingerprint(prompt), prompt, pairs=kept[start : start + MAX_BUNDLE_PAIRS])


def encode_instruction(row: Row, source: Source, prompter: Prompter, dropped: Counter[str]) -> Bundle:
    """Chat messages, MOSS, Alpaca, Firefly, prompt and completion, or a problem with a worked solution."""
    values = row.values
    stored = (values.get(name) for name in ("messages", "conversations", "chat", "plaintext", "chosen"))
    turns = next(filter(None, map(parse_dialogue, stored)), None)
    if turns is None and not source.columns:
        if isinstance(values.get("completion"), list):
            turns = (parse_dialogue(values.get("prompt")) or []) + (parse_dialogue(values["completion"]) or [])
        elif values.get("prompt") and isinstance(values.get("completion"), str):
            completion = fit_to(prompt := str(values["prompt"]), values["completion"], close=False)
            reply = (prompter.begin(prompt), prompter.response(completion))
            return _supervised([reply], prompter, dropped)
        for asked, answered in (("instruction", "output"), ("instruction", "response"), ("input", "target")):
            if turns is None and values.get(asked) and answered in values:
                question = STEP_BREAK.join(dict.fromkeys(str(values[k]) for k in (asked, "input") if values.get(k)))
                turns = [*_user(question), {"role": "assistant", "content": str(values[answered] or "")}]
    if turns is None:
        problem = to_problem(row, source)
        return encode_solution(
            problem if problem.solution else replace(problem, kind="open", solution=problem.answer), prompter, dropped
        )
    replies = [
        (prompter.conversation(turns[:index]), prompter.reply(turn["content"]))
        for index, turn in enumerate(turns)
        if index and turn["role"] == "assistant" and turn["content"]
    ]
    return _supervised(replies, prompter, dropped)


def encode_solution(problem: Problem, prompter: Prompter, dropped: Counter[str]) -> Bundle:
    reference = prompter.reference(problem)
    replies = [(prompter.prompt(problem.without_labels()), prompter.reply(reference))] if reference else []
    return _supervised(replies, prompter, dropped)


def _supervised(replies: list[tuple[Tokens, Tokens]], prompter: Prompter, dropped: Counter[str]) -> Bundle:
    """Each reply is scored in its own context; packing stores what the contexts share once."""
    fitting = [(context, reply) for context, reply in replies if len(context + reply) <= prompter.config.max_tokens]
    dropped += Counter({"too_long": len(replies) - len(fitting), "no_response": not replies})
    if not fitting:
        return Bundle("", [])
    shared = min(shared_length(fitting[0][0], context) for context, _ in fitting)
    traces = [Trace(context[shared:], reply) for context, reply in fitting]
    return Bundle(fingerprint(fitting[0][0]), fitting[0][0][:shared], traces=traces)
