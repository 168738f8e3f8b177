"""Responses in several stretches.

An agent may ask for a turn after a context that does not continue the turn before: it has trimmed its history, say.
The response then holds `NEW_STRETCH`, and after it that whole context. What stands before the mark is out of the
model's sight, when it samples and when it is trained.
"""

from collections.abc import Sequence

NEW_STRETCH = -1  # no token has this id


def stretches_of(tokens: Sequence[int]) -> list[list[int]]:
    """The runs of tokens between the marks. An agent's episode ends with a mark, so the last may be empty."""
    found = list[list[int]]()
    start = 0
    for _ in range(tokens.count(NEW_STRETCH)):
        end = tokens.index(NEW_STRETCH, start)
        found.append(list(tokens[start:end]))
        start = end + 1
    return [*found, list(tokens[start:])]


def in_sight(tokens: list[int]) -> list[int]:
    """What the model reads before it writes the token that follows these."""
    return stretches_of(tokens)[-1] if NEW_STRETCH in tokens else tokens


def without_marks(tokens: Sequence[int]) -> list[int]:
    """All stretches in a row, for a judge that reads a whole episode."""
    return [token for token in tokens if token != NEW_STRETCH]
