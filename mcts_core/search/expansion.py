"""The one way to add to a tree: sample from a node, cut the samples, merge them, and value them."""

import functools
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from mcts_core.config.search import StepSettings
from mcts_core.engine import Alternative, Engine, Sample, Sampling, Tokens, together
from mcts_core.grading.verdict import UNGRADED
from mcts_core.problems.types import Question
from mcts_core.search.episodes.base import Episodes, Steps
from mcts_core.search.judges.judge import Attempt, Judge, Labels
from mcts_core.search.judges.outcome import OutcomeJudge
from mcts_core.search.lookahead import Lookahead
from mcts_core.search.merging import Merger
from mcts_core.search.playing import Player
from mcts_core.search.steps import Splitter, cut_at_new_question, sample_response
from mcts_core.search.tree import Node, Tree, tokens_of
from mcts_core.seeds import derive_seed
from mcts_core.text.prompts import Prompter


@dataclass
class Expander:
    """The tool with which a strategy grows one problem's tree. Whatever it samples, it counts and keeps in the tree."""

    engine: Engine
    """What samples."""
    prompter: Prompter
    """What turns text into tokens and back."""
    judge: Judge
    """What values a step before the answer is known."""
    merger: Merger
    """What merges sibling steps that say the same."""
    config: StepSettings
    """The settings of `search`."""
    question: Question
    """What the model is asked."""
    labels: Labels | None
    """The answer and the grader. A search for evaluation has none."""
    prompt: Tokens
    """The question's token ids."""
    seed: int
    """This tree's seed, from which each sample's is derived."""
    episodes: Episodes
    """What answers the model's turns, and says where they end."""

    def __post_init__(self) -> None:
        self.splitter = Splitter(self.prompter, self.config, self.question.kind)
        self.room = self.prompter.room(self.prompt)
        self._seeds = {0: self.seed}  # by node id
        self._has_rewards = False
        self._finished = Counter[int]()  # how often each beginning has been finished

    @functools.cached_property
    def reference(self) -> Tokens:
        """The tokens of the worked solution, or none."""
        return self.prompter.reply(self.labels.reference) if self.labels and self.labels.reference else []

    @functools.cached_property
    def allowance(self) -> int:
        """The most tokens that one step may have."""
        return self.splitter.allowance(self.reference)

    async def expand(self, tree: Tree, node: Node) -> list[Node]:
        """Sample candidates for the step after `node`, and return them valued, but not yet attached.

        If `node` ends a turn that has to be answered, the only candidate is that answer.
        """
        config = self.config
        steps = tree.path(node)
        seed = self._seed(tree, node)
        if self.episodes.is_waiting(steps):
            with self.episodes.rollout(steps) as rollout:
                result = await self.episodes.answer(rollout, steps, self.room)
            await self._settle(tree, node, [], [result], seed)
            return [result]
        breadth = config.breadth if node.depth else config.root_breadth
        if config.force_completion and node.depth >= config.depth:
            breadth = 1
        to_the_end = config.step == "answer" or breadth == 1
        draws = self._draws(steps, breadth, seed, to_the_end)
        before = tokens_of(steps)
        samples = await self._sample(before, draws)
        if config.step == "line" and not to_the_end:
            samples = [await self._finish_line(steps, *drawn) for drawn in zip(samples, draws, strict=True)]

        candidates = [await self._step(steps, *drawn, to_the_end) for drawn in zip(samples, draws, strict=True)]
        if config.inject_reference and self.reference[: len(before)] == before and self.reference[len(before) :]:
            candidates.insert(0, await self._injected(steps, to_the_end))
        children = await self.merger.merge(candidates, self.question.kind, self.question.choices)
        children = children[: config.max_children]
        await self._settle(tree, node, samples, children, seed)
        return children

    async def finish(
        self,
        tree: Tree,
        node: Node,
        temperatures: Sequence[float] = (0.0,),
        forced: Alternative | None = None,
        alternatives: int = 0,
    ) -> list[Node]:
        """Go on from `node` to the end, once for each temperature, after the `forced` token if there is one.

        Returns the new leaves, valued and attached, after any turns and results that lead to them. An answer that
        `node` already has is only counted again.
        """
        config = self.config
        while node.observed and node.state is None:  # the model cannot begin in the middle of what it is told
            [node] = tree.children(node)
        steps = tree.path(node)
        before = tokens_of(steps)
        lead = [] if forced is None else [forced[0]]
        # Counted before anything is awaited, so that calls side by side draw what calls in turn would.
        beginning = derive_seed(self.seed, "finish", str(before + lead))
        self._finished[beginning] += 1
        seed = derive_seed(beginning, self._finished[beginning])
        room = self.episodes.room(steps, self.room) - len(lead)
        stop = self.episodes.stop(steps)
        draws = [
            Sampling(derive_seed(seed, place), room, temperature, config.top_p, config.top_k, stop, alternatives)
            for place, temperature in enumerate(temperatures)
        ]
        waiting = self.episodes.is_waiting(steps)
        over = self.prompter.is_finished(lead) or not room or self.episodes.is_waiting([*steps, Node(lead)])
        samples = [Sample([], [], "stop")] * len(draws) if over else await self._sample(before + lead, draws)
        if forced:  # "stop", because the engine does not see a stop string that begins in the forced token
            samples = [
                Sample(lead + s.tokens, [forced[1], *s.logprobs], "stop", [[], *s.alternatives]) for s in samples
            ]

        async def chain(sample: Sample, draw: Sampling) -> list[Node]:
            """The nodes of one answer: the sample's, and then any tool results and turns that follow it."""
            if waiting:
                return await player.to_the_end(steps, draw)
            first = await self._step(steps, sample, draw, to_the_end=True)
            first.forced = bool(forced)
            first.alternatives = sample.alternatives[: len(first.tokens)]
            first.forced_text = self.prompter.decode(lead)
            if not first.ending and self.episodes.goes_on([*steps, first]):
                return [first, *await player.to_the_end([*steps, first], draw)]
            first.ending = first.ending or "stop"
            return [first]

        player = Player(self.engine, self.episodes, self.prompt, scored=self.labels is not None)
        chains = await together(map(chain, samples, draws))
        tree.sampled_tokens += player.sampled_tokens
        attached = [self._attach(tree, node, chain) for chain in chains]
        leaves = [leaf for leaf in attached if leaf]
        await self._settle(tree, node, [] if waiting else samples, leaves, seed)
        return leaves

    def _attach(self, tree: Tree, node: Node, steps: list[Node]) -> Node | None:
        """Attach a chain of steps below `node`, and return its leaf.

        Steps that the tree already has are followed. If it has the whole answer, that is counted again, and None is
        returned.
        """

        def is_same_end(other: Node) -> bool:
            return not step.is_agents_end or other.state == step.state

        for step in steps:
            alike = (n for n in tree.children(node) if n.tokens == step.tokens and bool(n.ending) == bool(step.ending))
            twin = next((n for n in alike if n.observed == step.observed and is_same_end(n)), None)
            if twin and step.ending:
                twin.count += 1
                return None
            node = twin or tree.attach(node, step)
        return node

    def rehearse(self, rehearsal: Callable[[Tree, "Expander"], Awaitable[None]]) -> None:
        """Have `rehearsal` grow a scratch tree, with no grades, in the engine's spare time. See `lookahead`."""
        if not isinstance(self.engine, Lookahead):
            return

        async def on_scratch(engine: Engine) -> None:
            episodes = Episodes(self.prompter, self.question)
            copy = replace(self, engine=engine, judge=OutcomeJudge(), labels=None, episodes=episodes)
            await rehearsal(Tree(self.question.key, self.prompt), copy)

        self.engine.rehearse(on_scratch)

    def is_done(self, tree: Tree) -> bool:
        """Whether the tree has an answer that no other can beat. A reward on an unknown scale can always be beaten."""
        open_ended = self._has_rewards and self.labels is not None and not self.labels.knows_top_reward
        return tree.solved and not open_ended

    async def add_reference(self, tree: Tree) -> None:
        """Attach the whole reference solution, if there is one."""
        if self.reference:
            leaf = await self._injected([], to_the_end=True)
            await self._settle(tree, tree.root, [], [leaf], self.seed)
            tree.attach(tree.root, leaf)

    async def _sample(self, before: Tokens, draws: Sequence[Sampling]) -> list[Sample]:
        """Sample what follows `before`, once for each draw."""
        self.episodes.counts["turns"] += len(draws)
        return await sample_response(self.engine, self.prompter, self.prompt, before, draws, self.question.key)

    async def _settle(self, tree: Tree, node: Node, samples: list[Sample], children: list[Node], seed: int) -> None:
        """Count the samples, keep those that no child holds whole, and value the children."""
        tree.sampled_tokens += sum(len(sample.tokens) for sample in samples)
        held = [child.tokens for child in tree.children(node) + children]
        node.offshoots += [Node(sample.tokens, sample.logprobs) for sample in samples if sample.tokens not in held]
        parents = [node if child.parent is None else tree.nodes[child.parent] for child in children]
        paths = [[*tree.path(above), child] for above, child in zip(parents, children, strict=True)]
        await together(
            self._assess(tree, above, path, derive_seed(seed, "judge", place))
            for place, (above, path) in enumerate(zip(parents, paths, strict=True))
        )
        if self.labels:
            ended = [path for path in paths if path[-1].ending not in (None, "settled")]
            await self.labels.mark(ended)
            for path in ended:
                path[-1].value += self._outcome(path[-1].earned, tokens_of(path), len(path) - 1)
        self._lower_ungraded(tree, node, children)

    def _lower_ungraded(self, tree: Tree, parent: Node, children: list[Node]) -> None:
        """Lower the reward of each ungraded answer, such as a cut-off one, to the lowest reward in the tree.

        Otherwise, where rewards can be negative, the model would learn never to finish.
        """
        self._has_rewards |= any(a.reward is not None for child in children for a in (child, *child.offshoots))
        if not self._has_rewards:
            return
        steps = [*tree.nodes[1:], *(child for child in children if child.parent is None)]
        answers = [(step, answer) for step in steps for answer in (step, *step.offshoots) if answer.is_scored]
        floor = min(answer.earned for _, answer in answers)
        values = self.config.outcome
        for step, answer in answers:
            if answer.verdict not in UNGRADED or answer.earned == floor:
                continue
            if answer is step:
                above = parent if step.parent is None else tree.nodes[step.parent]
                now, before = (
                    self._outcome(r, tree.response(above) + step.tokens, above.depth) for r in (floor, step.earned)
                )
                step.value += now - before
            else:
                step.value += (floor - answer.earned) * (values.right - values.wrong) / len(step.rollouts)
            answer.reward = floor

    def _seed(self, tree: Tree, node: Node) -> int:
        """The seed for expanding `node`. It follows from the node's path, and not from the order of the work."""
        if node.parent is not None:
            place = tree.nodes[node.parent].children.index(node.id)
            self._seeds[node.id] = derive_seed(self._seeds[node.parent], place)
        return self._seeds[node.id]

    def _draws(self, steps: Steps, breadth: int, seed: int, to_the_end: bool) -> list[Sampling]:
        """How to sample each of `breadth` candidates for the step after `steps`."""
        config = self.config
        rng = random.Random(seed)
        room = self.episodes.room(steps, self.room)
        stop = self.episodes.stop(steps)
        if not to_the_end:
            room = min(room, self.allowance + config.step_slack)
            stop += ("\n",) if config.step == "line" else ()
        draws = []
        for place in range(breadth):
            if steps:
                temperature = 1.0 if rng.random() < config.unit_temperature_share else config.temperature
            else:
                temperature = config.temperature if config.root_temperature is None else config.root_temperature
            if config.greedy_first and place == 0:
                temperature = 0.0
            draws.append(Sampling(rng.getrandbits(63), room, temperature, config.top_p, config.top_k, stop))
        return draws

    async def _finish_line(self, steps: Steps, sample: Sample, draw: Sampling) -> Sample:
        """Sample on where a newline came too early: after next to nothing, or inside a statement."""
        before = tokens_of(steps)
        while (
            sample.finish == "stop"
            and not self.episodes.is_waiting([*steps, Node(sample.tokens)])
            and not cut_at_new_question(sample, self.prompter, before)
            and not self.splitter.boundaries(before, sample.tokens)
            and len(sample.tokens) < draw.max_tokens
        ):
            room = draw.max_tokens - len(sample.tokens)
            again = replace(draw, seed=derive_seed(draw.seed, room), max_tokens=room)
            [more] = await self._sample(before + sample.tokens, [again])
            sample = Sample(sample.tokens + more.tokens, sample.logprobs + more.logprobs, more.finish)
        return sample

    async def _step(self, steps: Steps, sample: Sample, draw: Sampling, to_the_end: bool) -> Node:
        """The node that a sample makes: cut before any new question, and to one step unless it runs `to_the_end`."""
        before = tokens_of(steps)
        cut = self._before_new_question(before, sample)
        if cut and not cut.tokens:  # nothing but a new question: the response is over
            return await self._given(steps, [self.prompter.eos])
        sample = cut or sample
        length = len(sample.tokens)
        if self.config.step == "chunk" and not to_the_end:
            length = self.splitter.chunk_length(before, sample.tokens, self.allowance)
        node = self._node(steps, sample.tokens[:length], sample.logprobs[:length])
        node.temperature = draw.temperature
        if cut and length == len(sample.tokens):
            node.ending = "stop"
        return node

    def _before_new_question(self, before: Tokens, sample: Sample) -> Sample | None:
        """The sample cut before a stop string, or None if it has none. The string may begin in the previous step."""
        if not before:
            return cut_at_new_question(sample, self.prompter)
        longer = Sample(before[-1:] + sample.tokens, [0.0, *sample.logprobs], "stop")
        cut = cut_at_new_question(longer, self.prompter, before[:-1])
        return cut and Sample(cut.tokens[1:], cut.logprobs[1:], "stop")

    async def _injected(self, steps: Steps, to_the_end: bool) -> Node:
        """The step of the reference solution that follows `steps`, or all its rest."""
        before = tokens_of(steps)
        rest = self.reference[len(before) : self.room]
        length = (
            len(rest) if to_the_end else self.splitter.reference_length(self.reference, len(before), self.allowance)
        )
        node = await self._given(steps, rest[:length])
        node.injected = True
        return node

    async def _given(self, steps: Steps, tokens: Tokens) -> Node:
        """A node for tokens that the model did not sample, with the log-probabilities that it gives them."""
        logprobs = await self.engine.score(self.prompt + tokens_of(steps), tokens, affinity=self.question.key)
        return self._node(steps, tokens, logprobs)

    def _node(self, steps: Steps, tokens: Tokens, logprobs: list[float]) -> Node:
        """A node for the tokens that follow `steps`, with its ending if the response ends there."""
        node = Node(tokens, logprobs, self.prompter.decode(tokens))
        node.ending = self.episodes.ending([*steps, node], self.room)
        return node

    async def _assess(self, tree: Tree, parent: Node, path: Steps, seed: int) -> None:
        """Value a path's last node by the judge: its confidence, divided by the depth past `judge.discount_after`.

        The outcome of a finished answer is added later, once it is graded.
        """
        child = path[-1]
        if child.observed and not child.ending:  # the turn before it has been judged, and the model has added nothing
            child.value = parent.value
            return
        assessment = await self.judge.assess(Attempt.of(self.question, self.prompt, path, seed, self.labels))
        if assessment is None:
            child.unjudged = True
            child.value = parent.value
        else:
            discount = max(parent.depth - self.config.judge.discount_after, 1)
            child.score = assessment.score
            child.rollouts = assessment.rollouts
            child.offshoots = [*assessment.branches]
            child.value = assessment.confidence / discount + assessment.expected_outcome
            tree.sampled_tokens += assessment.sampled_tokens
        rewards = {rollout.earned for rollout in child.offshoots if rollout.is_scored} or set(child.rollouts)
        if self.config.stop_when_settled and len(rewards) == 1 and not (child.injected or child.ending):
            child.ending = "settled"

    def _outcome(self, reward: float, response: Tokens, depth: int) -> float:
        """What a finished answer adds to its step's value: `wrong` at a reward of 0, up to `right` or `novel` at 1."""
        values = self.config.outcome
        if not reward:
            return values.wrong
        novel = self.reference and self.reference[: len(response)] != response
        scale = values.early_scale[depth] if depth < len(values.early_scale) else 1.0
        return reward * scale * (values.novel if novel else values.right) + (1 - reward) * values.wrong
