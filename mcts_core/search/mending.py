"""Where a wrong response arrives at its answer, and what the known answer would look like in that place."""

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

from mcts_core.engine import Tokens, shared_length
from mcts_core.grading.answers.extraction import final_answer
from mcts_core.text.prompts import Prompter

MENTIONS = 4  # only the last few are looked at, since a small number also turns up by chance


class Mention(NamedTuple):
    """Tokens `start` to `end` spell the wrong answer and one token more, which shows that the number is over."""

    start: int
    end: int
    mended: Tokens
    """What would stand there with the known answer."""


def mentions(response: Tokens, answer: str, prompter: Prompter) -> list[Mention]:
    """Each place that spells the response's own final answer, in order. `answer` is the known one."""
    pieces = [prompter.piece(token) for token in response]
    text, offsets = "".join(pieces), list(accumulate(map(len, pieces), initial=0))
    stated = final_answer(text)
    if not stated or stated == answer:
        return []
    found = []
    for match in list(re.finditer(rf"(?<![\w.]){re.escape(stated)}(?![.,]?\d|\w)", text))[-MENTIONS:]:
        start = bisect_right(offsets, match.start()) - 1
        end = min(bisect_left(offsets, match.end()) + 1, len(response))
        mended = prompter.continuation(text[offsets[start] : match.start()] + answer + text[match.end() : offsets[end]])
        if prompter.is_finished(response[:end]):
            mended.append(response[end - 1])
        alike = shared_length(response[start:end], mended)
        if alike < min(len(mended), end - start):
            found.append(Mention(start + alike, end, mended[alike:]))
    return found
