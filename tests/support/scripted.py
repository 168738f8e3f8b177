import asyncio
import math
import random
from collections import Counter

from mcts_core.config import GradingConfig, SearchConfig
from mcts_core.engine import Sample, Usage
from mcts_core.grading.grader import Grader
from mcts_core.search.judges.judge import JudgeContext
from mcts_core.search.merging import Merger
from mcts_core.search.searcher import Searcher


class ScriptedEngine:
    """`script` maps a response so far to the texts that follow it, in turn. A text that ends in `$` ends with EOS."""

    def __init__(self, prompter, script, confidence=lambda text: -1.0):
        self.prompter, self.script, self.confidence = prompter, script, confidence
        self.usage, self.seen, self.draws = Usage(), [], []

    async def sample(self, prefix, draws, *, affinity=""):
        text = self.prompter.decode(prefix)
        self.seen.append(text)
        self.draws += draws
        options = self.script[max((key for key in self.script if text.endswith(key)), key=len)]
        return [self._cut(options[place % len(options)], draw) for place, draw in enumerate(draws)]

    def _cut(self, text, draw):
        tokens = self.prompter.response(text.removesuffix("$"), finished=text.endswith("$"))[: draw.max_tokens]
        for length in range(1, len(tokens) + 1):
            if any(stop in self.prompter.decode(tokens[:length]) for stop in draw.stop):
                return Sample(tokens[:length], [-0.1] * length, "stop")
        return Sample(tokens, [-0.1] * len(tokens), "eos" if self.prompter.is_finished(tokens) else "length")

    async def score(self, prefix, tokens, *, affinity=""):
        self.seen.append(self.prompter.decode(prefix + tokens))
        return [-0.2] * len(tokens)

    async def score_next(self, prefix, candidates, *, affinity=""):
        self.seen.append(text := self.prompter.decode(prefix))
        return [self.confidence(text)] * len(candidates)


def searcher_for(engine, **settings):
    defaults = {
        "strategy": "puct",
        "root_breadth": 2,
        "breadth": 2,
        "step": "line",
        "judge": {"kind": "outcome"},
        "merge": {"threshold": None},
    }
    config, prompter = SearchConfig(**defaults | settings), engine.prompter
    judge = config.judge.definition.make(JudgeContext(engine, prompter, config, None))
    return Searcher(engine, prompter, judge, Merger(config.merge), config)


def search(engine, problem, seed=0, **settings):
    with Grader(GradingConfig()) as grader:
        return asyncio.run(searcher_for(engine, **settings).for_training(problem, grader, seed))


class WeightedEngine:
    """A model that writes one of `answers`, each with its weight as its probability, one token at a time."""

    def __init__(self, prompter, prompt, answers):
        self.prompter, self.prompt, self.usage, self.written = prompter, prompt, Usage(), []
        self.answers = [(prompter.response(text), weight) for text, weight in answers.items()]

    def _next(self, response):
        weights = Counter()
        for tokens, weight in self.answers:
            if tokens[: len(response)] == response:
                weights[tokens[len(response)]] += weight
        return [(token, math.log(weight / weights.total())) for token, weight in weights.most_common()]

    async def sample(self, prefix, draws, *, affinity=""):
        return [self._draw(prefix[len(self.prompt) :], draw) for draw in draws]

    def _draw(self, before, draw):
        rng, tokens, logprobs, alternatives, finish = random.Random(draw.seed), [], [], [], None
        while not finish:
            options = self._next(before + tokens)
            token, logprob = (
                rng.choices(options, [math.exp(p) for _, p in options])[0] if draw.temperature else options[0]
            )
            tokens.append(token)
            logprobs.append(logprob)
            alternatives += [options[: draw.alternatives]] * bool(draw.alternatives)
            stopped = any(stop in self.prompter.decode(tokens) for stop in draw.stop)
            ended = self.prompter.is_finished(tokens)
            finish = "eos" if ended else "stop" if stopped else "length" if len(tokens) == draw.max_tokens else None
        self.usage.sampled += len(tokens)
        self.written.append(before + tokens)
        return Sample(tokens, logprobs, finish, alternatives)

    async def score(self, prefix, tokens, *, affinity=""):
        before = prefix[len(self.prompt) :]
        return [dict(self._next(before + tokens[:place])).get(token, -30.0) for place, token in enumerate(tokens)]
