"""Searching one problem: sample steps, cut them, merge them and value them, under PUCT."""

import functools
import random
from dataclasses import dataclass, replace

from mcts_core.config import SearchConfig
from mcts_core.engine import Engine, Sample, Sampling, Tokens, together
from mcts_core.grading.grader import Grader
from mcts_core.problems.types import Problem, Question
from mcts_core.prompts import Prompter, with_choices
from mcts_core.search.judges import Attempt, Judge, Labels
from mcts_core.search.merging import Merger
from mcts_core.search.puct import grow
from mcts_core.search.steps import Splitter, cut_at_new_question
from mcts_core.search.tree import Ending, Node, Tree
from mcts_core.seeds import derive_seed


@dataclass(frozen=True)
class Searcher:
    """Run many of these coroutines at once, so that the engine sees large batches."""

    engine: Engine
    prompter: Prompter
    judge: Judge
    merger: Merger
    config: SearchConfig

    async def for_training(self, problem: Problem, grader: Grader, seed: int) -> Tree:
        """Search with the answer in view. An unsolved problem gets a second search with a hint, if hints are on."""
        question, labels = problem.without_labels(), None
        if problem.kind != "open":
            answer = f"({problem.answer})" if problem.kind == "choice" else problem.answer
            labels = Labels(answer, self.prompter.reference(problem), functools.partial(grader.grade, problem))
        tree = await self._search(question, labels, seed)
        lines = problem.solution.splitlines()
        hint = "\n".join(lines[: int(len(lines) * self.config.hint)])
        if labels and hint and not tree.solved and self.prompter.room(self.prompter.prompt(question, hint)) > 0:
            spent = tree.sampled_tokens
            tree = await self._search(question, labels, derive_seed(seed, "hint"), hint)
            tree.sampled_tokens += spent
        return tree

    async def blind(self, question: Question, seed: int) -> Tree:
        """Search with no answer, reference or hint: values come from the judge alone."""
        return await self._search(question, None, seed)

    async def _search(self, question: Question, labels: Labels | None, seed: int, hint: str = "") -> Tree:
        prompt = self.prompter.prompt(question, hint)
        tree = Tree(question.key, prompt, with_choices(question), labels.answer if labels else "", hint)
        seed = derive_seed(seed, question.key)
        await grow(tree, _Expander(self, question, labels, prompt, seed).expand, self.config, seed)
        return tree


class _Expander:
    def __init__(self, searcher: Searcher, question: Question, labels: Labels | None, prompt: Tokens, seed: int):
        self.engine, self.prompter, self.config = searcher.engine, searcher.prompter, searcher.config
        self.judge, self.merger = searcher.judge, searcher.merger
        self.question, self.labels, self.prompt, self.seed = question, labels, prompt, seed
        self.splitter = Splitter(self.prompter, self.config, question.kind)
        self.reference = self.prompter.response(labels.reference) if labels and labels.reference else []
        self.allowance = self.splitter.allowance(self.reference)
        self.room = self.prompter.room(prompt)
        self.places = {0: seed}  # each node's seed, derived from its path

    async def expand(self, tree: Tree, node: Node) -> list[Node]:
        config, before, seed = self.config, tree.response(node), self._seed(tree, node)
        breadth = config.breadth if node.depth else config.root_breadth
        if config.force_completion and node.depth >= config.depth:
            breadth = 1
        to_the_end = config.step == "answer" or breadth == 1
        draws = self._draws(node, breadth, seed, self.room - len(before), to_the_end)
        samples = await self.engine.sample(self.prompt + before, draws, affinity=self.question.key)
        if config.step == "line" and not to_the_end:
            samples = [await self._finish_line(before, *drawn) for drawn in zip(samples, draws, strict=True)]
        tree.sampled_tokens += sum(len(sample.tokens) for sample in samples)

        candidates = [await self._step(before, *drawn, to_the_end) for drawn in zip(samples, draws, strict=True)]
        if config.inject_reference and self.reference[: len(before)] == before and self.reference[len(before) :]:
            candidates.insert(0, await self._injected(before, to_the_end))
        children = await self.merger.merge(candidates, self.question.kind, self.question.choices)
        children = children[: config.max_children]
        await together(
            self._value(tree, node, child, before + child.tokens, derive_seed(seed, "judge", place))
            for place, child in enumerate(children)
        )
        return children

    def _seed(self, tree: Tree, node: Node) -> int:
        if node.parent is not None:
            self.places[node.id] = derive_seed(
                self.places[node.parent], tree.nodes[node.parent].children.index(node.id)
            )
        return self.places[node.id]

    def _draws(self, node: Node, breadth: int, seed: int, room: int, to_the_end: bool) -> list[Sampling]:
        config, rng = self.config, random.Random(seed)
        stop = tuple(self.prompter.config.stop)
        if not to_the_end:
            room = min(room, self.allowance + config.step_slack)
            stop += ("\n",) if config.step == "line" else ()
        draws = []
        for place in range(breadth):
            if node.depth:
                temperature = 1.0 if rng.random() < config.unit_temperature_share else config.temperature
            else:
                temperature = config.temperature if config.root_temperature is None else config.root_temperature
            if config.greedy_first and place == 0:
                temperature = 0.0
            draws.append(Sampling(rng.getrandbits(63), room, temperature, config.top_p, config.top_k, stop))
        return draws

    async def _finish_line(self, before: Tokens, sample: Sample, draw: Sampling) -> Sample:
        """Sample on where a newline came too early: after next to nothing, or inside a statement."""
        while (
            sample.finish == "stop"
            and not cut_at_new_question(sample, self.prompter)
            and not self.splitter.boundaries(before, sample.tokens)
            and (room := draw.max_tokens - len(sample.tokens)) > 0
        ):
            again = replace(draw, seed=derive_seed(draw.seed, room), max_tokens=room)
            [more] = await self.engine.sample(self.prompt + before + sample.tokens, [again], affinity=self.question.key)
            sample = Sample(sample.tokens + more.tokens, sample.logprobs + more.logprobs, more.finish)
        return sample

    async def _step(self, before: Tokens, sample: Sample, draw: Sampling, to_the_end: bool) -> Node:
        cut = self._before_new_question(before, sample)
        if cut and not cut.tokens:  # nothing but a new question: the response is over
            return await self._given(before, [self.prompter.eos])
        sample = cut or sample
        length = len(sample.tokens)
        if self.config.step == "chunk" and not to_the_end:
            length = self.splitter.chunk_length(before, sample.tokens, self.allowance)
        node = self._node(before, sample.tokens[:length], sample.logprobs[:length])
        node.temperature = draw.temperature
        if cut and length == len(sample.tokens):
            node.ending = "stop"
        return node

    def _before_new_question(self, before: Tokens, sample: Sample) -> Sample | None:
        """A stop string can begin in the previous step, as when that ended with its newline."""
        if not before:
            return cut_at_new_question(sample, self.prompter)
        cut = cut_at_new_question(Sample(before[-1:] + sample.tokens, [0.0, *sample.logprobs], "stop"), self.prompter)
        return cut and Sample(cut.tokens[1:], cut.logprobs[1:], "stop")

    async def _injected(self, before: Tokens, to_the_end: bool) -> Node:
        rest = self.reference[len(before) : self.room]
        length = (
            len(rest) if to_the_end else self.splitter.reference_length(self.reference, len(before), self.allowance)
        )
        node = await self._given(before, rest[:length])
        node.injected = True
        return node

    async def _given(self, before: Tokens, tokens: Tokens) -> Node:
        logprobs = await self.engine.score(self.prompt + before, tokens, affinity=self.question.key)
        return self._node(before, tokens, logprobs)

    def _node(self, before: Tokens, tokens: Tokens, logprobs: list[float]) -> Node:
        ending: Ending | None = None
        if self.prompter.is_finished(tokens):
            ending = "eos"
        elif len(before) + len(tokens) >= self.room:
            ending = "length"
        return Node(tokens, logprobs, self.prompter.decode(tokens), ending)

    async def _value(self, tree: Tree, parent: Node, child: Node, response: Tokens, seed: int) -> None:
        """value = confidence / max(parent's depth - 3, 1) + outcome"""
        attempt = Attempt(self.question, self.prompt, response, child.ending is not None, seed, self.labels)
        assessment = await self.judge.assess(attempt)
        if assessment is None:
            child.unjudged, child.value = True, parent.value
        else:
            discount = max(parent.depth - self.config.judge.discount_after, 1)
            child.score, child.rollouts = assessment.score, assessment.rollouts
            child.value = assessment.confidence / discount + assessment.expected_outcome
            tree.sampled_tokens += assessment.sampled_tokens
        if child.ending and self.labels:
            child.verdict = await self.labels.grade(self.prompter.decode(response), child.ending == "length")
            child.value += self._outcome(child.verdict == "correct", response, parent.depth)
        elif self.config.stop_when_settled and len(set(child.rollouts)) == 1 and not child.injected:
            child.ending = "settled"

    def _outcome(self, right: bool, response: Tokens, depth: int) -> float:
        values = self.config.outcome
        if not right:
            return values.wrong
        novel = self.reference and self.reference[: len(response)] != response
        scale = values.early_scale[depth] if depth < len(values.early_scale) else 1.0
        return scale * (values.novel if novel else values.right)
