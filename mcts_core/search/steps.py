"""Where a step ends. Cuts fall between tokens, so ids, log-probabilities and text always agree."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from mcts_core.config.data import Kind
from mcts_core.config.search import StepSettings
from mcts_core.engine import Engine, Sample, Sampling, Tokens, together
from mcts_core.grading.answers.extraction import states_answer
from mcts_core.problems.python_code import ends_statement
from mcts_core.seeds import derive_seed
from mcts_core.stretches import in_sight
from mcts_core.text.prompts import Prompter
from mcts_core.text.thinking import after_thinking, answer_start

SENTENCE_END = re.compile(r"[.!?]\s*$")


def cut_at_new_question(sample: Sample, prompter: Prompter, before: Sequence[int] = ()) -> Sample | None:
    """The sample cut where a stop string begins, as when the model goes on to invent a new question.

    Returns None if the sample has no stop string outside its thinking. `before` is the response so far.
    """
    if sample.finish != "stop" or not prompter.config.stop:
        return None
    pieces = [prompter.piece(token) for token in sample.tokens]
    text = "".join(pieces)
    if not any(stop in text for stop in prompter.config.stop):
        return None
    earlier = prompter.text(before)
    answer = answer_start(earlier + text)
    if answer is None:
        return None
    found = (text.find(stop, max(0, answer - len(earlier))) for stop in prompter.config.stop)
    starts = [start for start in found if start >= 0]
    if not starts:
        return None
    # A token that straddles the start may hold the end of the answer, so it stays whole.
    keep = sum(offset < min(starts) for offset in accumulate(map(len, pieces[:-1]), initial=0))
    return Sample(sample.tokens[:keep], sample.logprobs[:keep], "stop")


async def sample_response(
    engine: Engine, prompter: Prompter, prompt: Tokens, before: Tokens, draws: Sequence[Sampling], affinity: str = ""
) -> list[Sample]:
    """Sample what follows `prompt` and the response so far, `before`, once for each draw.

    A sample that meets one of `prompt.stop` while the model is thinking is resumed.
    """
    context = in_sight(prompt + before)

    def interrupted(sample: Sample, draw: Sampling) -> bool:
        at_new_question = sample.finish == "stop" and bool(prompter.config.stop) and "\n" not in draw.stop
        return at_new_question and prompter.is_thinking(before + sample.tokens)

    async def resumed(sample: Sample, draw: Sampling) -> Sample:
        while interrupted(sample, draw):
            room = draw.max_tokens - len(sample.tokens)
            if not room:
                return replace(sample, finish="length")
            again = replace(draw, seed=derive_seed(draw.seed, room), max_tokens=room)
            [more] = await engine.sample(context + sample.tokens, [again], affinity=affinity)
            alternatives = sample.alternatives + more.alternatives
            sample = Sample(sample.tokens + more.tokens, sample.logprobs + more.logprobs, more.finish, alternatives)
        return sample

    samples = await engine.sample(context, draws, affinity=affinity)
    return await together(map(resumed, samples, draws)) if any(map(interrupted, samples, draws)) else samples


class Splitter:
    """Decides where one reasoning step ends, in a sample or in a reference solution."""

    def __init__(self, prompter: Prompter, config: StepSettings, kind: Kind) -> None:
        self.prompter = prompter
        self.config = config
        self.is_code = kind in ("code", "program")

    def allowance(self, reference: Tokens) -> int:
        """The most tokens that a step may have: fewer for a short reference, so that it still spans the depth."""
        cap = self.config.step_tokens
        if not reference or self.config.step != "chunk":
            return cap
        return min(cap, max(1, int(cap * self.config.min_step_share), len(reference) // max(1, self.config.depth - 1)))

    def boundaries(self, before: Tokens, tokens: Tokens) -> list[int]:
        """The lengths at which `tokens` may be cut: after lines, or failing that sentences.

        In code, a cut must also end a whole statement. No piece is shorter than `min_step_chars`.
        """
        pieces = [self.prompter.piece(token) for token in tokens]
        ends = [i + 1 for i, piece in enumerate(pieces) if "\n" in piece]
        if self.is_code:
            answers = (after_thinking(self.prompter.text(before + tokens[:end])) for end in ends)
            ends = [end for end, code in zip(ends, answers, strict=True) if not code or ends_statement(code)]
        elif not ends and self.config.step == "chunk":
            ends = [i + 1 for i, (a, b) in enumerate(pairwise(pieces)) if SENTENCE_END.search(a) and b[:1].isspace()]
        kept: list[int] = []
        for end in ends:
            if len("".join(pieces[kept[-1] if kept else 0 : end]).strip()) >= self.config.min_step_chars:
                kept.append(end)
        return kept

    def chunk_length(self, before: Tokens, tokens: Tokens, allowance: int) -> int:
        """How many of a sample's tokens make one step, under `search.step=chunk`."""
        content = len(tokens) - self.prompter.is_finished(tokens)
        ends = [end for end in self.boundaries(before, tokens) if end < content]
        if not ends:
            return len(tokens)
        pieces = list(pairwise([0, *ends, len(tokens)]))
        texts = ["".join(map(self.prompter.piece, tokens[start:end])) for start, end in pieces]
        if not self.is_code:
            for (start, end), text in zip(pieces, texts, strict=True):
                if states_answer(text) and not self.prompter.is_thinking(before + tokens[:end]):
                    # A first step must leave something to decide; a later one ends with its answer.
                    return start if start and not before else end
        unfinished = content == len(tokens) and (self.is_code or not SENTENCE_END.search(texts[-1]))
        fills = self.is_code or ends[-1] >= self.config.min_fill * allowance
        return ends[-1] if unfinished and fills else len(tokens)

    def reference_length(self, reference: Tokens, start: int, allowance: int) -> int:
        """How many tokens of the reference, from `start`, make one injected step.

        A first step is the whole reference only if that cannot be cut.
        """
        rest = reference[start:]
        ends = [end for end in self.boundaries(reference[:start], rest) if end < len(rest) - 1]
        if start or not ends:
            ends.append(len(rest))
        fitting = [end for end in ends if end <= self.config.inject_fill * allowance]
        return fitting[-1] if fitting and self.config.step == "chunk" else ends[0]
