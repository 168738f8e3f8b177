"""Given training data, as bundles of token ids: preference pairs, and instruction sets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from mcts_core.config import Source
from mcts_core.engine import Tokens, shared_length
from mcts_core.learning.examples import Bundle, Pair, Trace
from mcts_core.learning.preferences import STEP_BREAK, TextPair, user_turn
from mcts_core.problems.dialogues import UNSCORED, parse_dialogue, says_no, with_system
from mcts_core.problems.files import Row
from mcts_core.problems.parsing import to_problem
from mcts_core.problems.types import Problem, SkippedRow
from mcts_core.seeds import fingerprint
from mcts_core.text.prompts import Prompter
from mcts_core.text.thinking import fit_to

GIVEN_COLUMNS = frozenset({"chosen", "rejected", "response0", "response1", "completion", "messages", "plaintext"})
MAX_BUNDLE_PAIRS = 16  # a bundle is never split between rows, so this bounds a row's size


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
            kept.append(Pair(prefix, chosen, rejected, pair.smoothing))
    for start in range(0, len(kept), MAX_BUNDLE_PAIRS):
        yield Bundle(fingerprint(prompt), prompt, pairs=kept[start : start + MAX_BUNDLE_PAIRS])


def encode_instruction(row: Row, source: Source, prompter: Prompter, dropped: Counter[str]) -> Bundle:
    """Chat messages, MOSS, Alpaca, Firefly, prompt and completion, or a problem with a worked solution."""
    values = row.values
    if "completion" in values and says_no(values.get("label")):
        raise SkippedRow("the label marks the completion as a bad one")
    stored = (values.get(name) for name in ("messages", "conversations", "chat", "plaintext", "chosen"))
    turns = next(filter(None, map(parse_dialogue, stored)), None)
    if turns is None and not source.columns:
        if isinstance(values.get("completion"), list):
            turns = (parse_dialogue(values.get("prompt")) or []) + (parse_dialogue(values["completion"]) or [])
        elif values.get("prompt") and isinstance(values.get("completion"), str):
            prompt = str(values["prompt"])
            completion = fit_to(prompt, values["completion"], close=False)
            reply = (prompter.begin(prompt), prompter.response(completion))
            return _supervised([reply], prompter, dropped)
        for asked, answered in (("instruction", "output"), ("instruction", "response"), ("input", "target")):
            if turns is None and values.get(asked) and answered in values:
                question = STEP_BREAK.join(dict.fromkeys(str(values[k]) for k in (asked, "input") if values.get(k)))
                turns = [*user_turn(question), {"role": "assistant", "content": str(values[answered] or "")}]
    if turns is None:
        problem = to_problem(row, source)
        return encode_solution(
            problem if problem.solution else replace(problem, kind="open", solution=problem.answer), prompter, dropped
        )
    turns = with_system(values, turns) if turns else []
    replies = [
        (prompter.conversation(turns[:index]), prompter.reply(turn["content"]))
        for index, turn in enumerate(turns)
        if index and turn["role"] == "assistant" and turn["content"] and UNSCORED not in turn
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
