"""Given training data, as example groups of token ids: preference pairs, and instruction sets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from mcts_core.config import Source
from mcts_core.engine import Tokens, shared_length
from mcts_core.environment import Message
from mcts_core.errors import UnwritableError
from mcts_core.learning.examples import ExampleGroup, Pair, Trace, joined
from mcts_core.learning.preferences import STEP_BREAK, TextPair, user_turn
from mcts_core.problems.calls import conversation_with_calls, tools_of
from mcts_core.problems.dialogues import UNSCORED, parse_dialogue, says_no, with_system
from mcts_core.problems.files import Row
from mcts_core.problems.parsing import to_problem
from mcts_core.problems.types import Problem, Question, SkippedRow
from mcts_core.search.episodes.agent import AgentEpisodes
from mcts_core.seeds import fingerprint
from mcts_core.text.prompts import Prompter
from mcts_core.text.thinking import fit_to
from mcts_core.text.tools import offered_of
from mcts_core.text.turns import Turns

GIVEN_COLUMNS = frozenset({"chosen", "rejected", "response0", "response1", "completion", "messages", "plaintext"})
_Reply = tuple[Tokens, Tokens, list[int]]  # a context, what follows it, and the places in that of tools' results
MAX_BUNDLE_PAIRS = 16  # the trainer usually keeps a group in one row, so this bounds a row's size


def encode_pairs(
    pairs: list[TextPair], prompter: Prompter, dropped: Counter[str], tools: Sequence[Message] = ()
) -> Iterator[ExampleGroup]:
    """Encode text pairs that share one prompt, and count in `dropped` those that are tied or too long.

    Each part is encoded by itself, so both sides get the same prompt ids. A conversation is offered its row's tools,
    and else `tools`.
    """
    if not pairs:
        dropped["no rated pair"] += 1
        return
    text = pairs[0].prompt
    tools = offered_of(pairs[0].tools, tools)
    prompt = prompter.begin(text) if isinstance(text, str) else prompter.conversation(text, tools)
    kept = []
    for pair in pairs:
        encoded = _pair_with_calls(pair, prompter) if pair.turns else _pair_of_texts(pair, prompter)
        chosen, rejected = encoded.chosen, encoded.rejected
        if chosen == rejected or not chosen or not rejected:
            dropped["tie"] += 1
        elif len(prompt) + len(encoded.prefix) + max(len(chosen), len(rejected)) > prompter.config.max_tokens:
            dropped["too_long"] += 1
        else:
            kept.append(encoded)
    for start in range(0, len(kept), MAX_BUNDLE_PAIRS):
        yield ExampleGroup(fingerprint(prompt), prompt, pairs=kept[start : start + MAX_BUNDLE_PAIRS])


def _pair_of_texts(pair: TextPair, prompter: Prompter) -> Pair:
    """Encode a pair whose sides are text. Its earlier steps become the prefix."""
    before = list(pair.before)
    sides = [pair.chosen, pair.rejected]
    is_plain = isinstance(pair.prompt, str)
    context = pair.prompt if isinstance(pair.prompt, str) else prompter.generation_prompt
    if before:
        before[0] = fit_to(context, before[0])
    else:  # what follows a plain prompt may be thinking that was never closed, as in our own exports
        sides = [fit_to(context, side, close=not is_plain) for side in sides]
    prefix = [token for step in before for token in prompter.encode(step)]
    chosen, rejected = map(prompter.response, sides, pair.finished)
    return Pair(prefix, chosen, rejected, pair.smoothing)


def _pair_with_calls(pair: TextPair, prompter: Prompter) -> Pair:
    """Encode a pair in which tools are called. The calls and results that both sides begin with become the prefix."""
    shared, *sides = pair.turns
    context = [turn | {UNSCORED: "true"} for turn in shared]
    (chosen, in_chosen), (rejected, in_rejected) = (Turns(prompter).episode([*context, *side]) for side in sides)
    start = min({*range(len(chosen) + 1)} - {*in_chosen})
    observed = ([place - start for place in places if place >= start] for places in (in_chosen, in_rejected))
    return Pair(chosen[:start], chosen[start:], rejected[start:], pair.smoothing, *observed)


def encode_instruction(
    row: Row, source: Source, prompter: Prompter, dropped: Counter[str], tools: Sequence[Message] = ()
) -> ExampleGroup:
    """Encode one row of an instruction set, with a trace for each reply that is to be learned.

    The row may hold chat messages, MOSS, xLAM, Glaive, Alpaca, Firefly, a prompt and a completion, or a problem with a
    worked solution. A conversation is offered its row's tools, and else `tools`.
    """
    values = row.values
    if "completion" in values and says_no(values.get("label")):
        raise SkippedRow("the label marks the completion as a bad one")
    tools = offered_of(tools_of(row), tools)
    messages = conversation_with_calls(row)
    if messages:
        return _with_calls(with_system(values, messages), tools, prompter, dropped)
    stored = (values.get(name) for name in ("messages", "conversations", "chat", "plaintext", "chosen"))
    turns = next(filter(None, map(parse_dialogue, stored)), None)
    if turns is None and not source.columns:
        if isinstance(values.get("completion"), list):
            turns = (parse_dialogue(values.get("prompt")) or []) + (parse_dialogue(values["completion"]) or [])
        elif values.get("prompt") and isinstance(values.get("completion"), str):
            prompt = str(values["prompt"])
            completion = fit_to(prompt, values["completion"], close=False)
            reply: _Reply = (prompter.begin(prompt), prompter.response(completion), [])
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
    replies: list[_Reply] = [
        (prompter.conversation(turns[:index], tools), prompter.reply(turn["content"]), [])
        for index, turn in enumerate(turns)
        if index and turn["role"] == "assistant" and turn["content"] and UNSCORED not in turn
    ]
    return _supervised(replies, prompter, dropped)


def _with_calls(
    messages: list[Message], tools: Sequence[Message], prompter: Prompter, dropped: Counter[str]
) -> ExampleGroup:
    """Encode a conversation in which tools are called.

    All that follows a user's turn is one episode, encoded as search would have made it.
    """
    replies: list[_Reply] = []
    for acts, run in groupby(range(len(messages)), lambda place: messages[place]["role"] in ("assistant", "tool")):
        places = list(run)
        if acts and places[0]:
            tokens, observed = Turns(prompter).episode(messages[places[0] : places[-1] + 1])
            if len(tokens) > len(observed):
                replies.append((prompter.conversation(messages[: places[0]], tools), tokens, observed))
    return _supervised(replies, prompter, dropped)


def encode_solution(
    problem: Problem, prompter: Prompter, dropped: Counter[str], asked: Question | None = None
) -> ExampleGroup:
    """Encode a problem's worked solution as one trace. The group is empty if there is none that can be used.

    `asked` is the problem's question as an environment has completed it.
    """
    reference = prompter.reference(problem)
    if not (problem.worked or reference):
        return _supervised([], prompter, dropped)
    try:
        tokens, observed = (
            Turns(prompter).episode(problem.worked) if problem.worked else (prompter.reply(reference), [])
        )
    except UnwritableError as cause:
        dropped[str(cause)] += 1
        return ExampleGroup("", [])
    return _supervised([(prompter.prompt(asked or problem.without_labels()), tokens, observed)], prompter, dropped)


async def encode_replies(episodes: AgentEpisodes, replies: Sequence[Message], dropped: Counter[str]) -> ExampleGroup:
    """Encode the episode in which an agent gets these replies, as one trace. The group is empty if there is none."""
    try:
        steps = await episodes.demonstration(replies)
    except UnwritableError as cause:
        dropped[str(cause)] += 1
        return ExampleGroup("", [])
    tokens, observed = joined(steps)
    return ExampleGroup(
        fingerprint(episodes.prompt()), episodes.prompt(), traces=[Trace([], tokens, observed=observed)]
    )


def _supervised(replies: list[_Reply], prompter: Prompter, dropped: Counter[str]) -> ExampleGroup:
    """A group with a trace for each reply that fits `prompt.max_tokens`.

    Each reply is scored in its own context; packing stores what the contexts share once.
    """
    fitting = [reply for reply in replies if len(reply[0] + reply[1]) <= prompter.config.max_tokens]
    dropped += Counter({"too_long": len(replies) - len(fitting), "no_response": not replies})
    if not fitting:
        return ExampleGroup("", [])
    shared = min(shared_length(fitting[0][0], context) for context, *_ in fitting)
    traces = [Trace(context[shared:], reply, observed=observed) for context, reply, observed in fitting]
    return ExampleGroup(fingerprint(fitting[0][0]), fitting[0][0][:shared], traces=traces)
