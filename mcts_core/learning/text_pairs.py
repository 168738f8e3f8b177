"""Pairs as text, in the plain form that TRL reads."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mcts_core.engine import Tokens
from mcts_core.learning.examples import ExampleGroup, Pair
from mcts_core.search.leaves import answers
from mcts_core.search.tree import Tree
from mcts_core.stretches import in_sight, stretches_of
from mcts_core.text.prompts import Prompter


def whole_answers(group: ExampleGroup, tree: Tree | None, prompter: Prompter) -> ExampleGroup:
    """The group with each side of its pairs carried on to the end of an answer in the tree.

    The chosen side gets the best answer that follows it, and the rejected side the worst. TRL ends every side with EOS,
    so a step would teach it to stop in mid-answer. A pair that cannot be finished, or that would then prefer the worse
    answer, is left out.
    """
    endings = [
        (path[-1].earned, [token for step in path for token in step.tokens])
        for path in (answers(tree) if tree else ())
        if not path[-1].is_cut_off and path[-1].verdict != "unscored"
    ]

    def following(pair: Pair, side: Tokens) -> list[tuple[float, Tokens]]:
        begun = pair.prefix + side
        return [(earned, tokens[len(pair.prefix) :]) for earned, tokens in endings if tokens[: len(begun)] == begun]

    def ended(side: Tokens) -> Tokens:
        return side if prompter.is_finished(side) else [*side, prompter.eos]

    pairs = []
    for pair in group.pairs:
        best, worst = max(following(pair, pair.chosen), default=None), min(following(pair, pair.rejected), default=None)
        if prompter.is_finished(pair.chosen) and prompter.is_finished(pair.rejected):
            pairs.append(pair)
        elif best and worst and best[0] >= worst[0] and best[1] != worst[1]:
            pairs.append(replace(pair, chosen=ended(best[1]), rejected=ended(worst[1])))
    return replace(group, pairs=pairs)


def _first_turn(side: Tokens, prompter: Prompter) -> Tokens:
    """A side up to the end of the model's first turn.

    A row has no way to say that a tool's result is not to be trained on, so a side ends with its first call.
    """
    side = stretches_of(side)[0]
    return side[: next((place for place, token in enumerate(side, 1) if token in prompter.end_tokens), len(side))]


def text_pairs(groups: Iterable[ExampleGroup], prompter: Prompter, number: int) -> Iterator[dict[str, Any]]:
    """A row of text for each pair of round `number`. TRL's tokenizer adds BOS and EOS, so they are left out."""
    adds_bos = bool(prompter.begin(""))
    for group in groups:
        for pair in group.pairs:
            sides = {"chosen": _first_turn(pair.chosen, prompter), "rejected": _first_turn(pair.rejected, prompter)}
            if sides["chosen"] == sides["rejected"]:
                continue
            context = in_sight(group.prompt + pair.prefix)[adds_bos:]
            prompt = prompter.decode(context, special=True)
            row: dict[str, Any] = {"prompt": prompt}
            for side, tokens in sides.items():
                finished = prompter.is_finished(tokens)
                # Decoded in context, because some tokenizers drop the space that a text begins with.
                row[side] = prompter.decode(context + tokens[: len(tokens) - finished], special=True)[len(prompt) :]
                row[f"{side}_finished"] = finished
            yield row | {"label_smoothing": pair.smoothing, "round": number, "problem": group.problem}
