"""Signs that a run is going wrong, in plain words, each with the setting to change."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from statistics import fmean
from types import MappingProxyType
from typing import Any, get_args

from mcts_core.environment import Failure
from mcts_core.evaluation.statistics import auc
from mcts_core.search.tree import Tree

LOOP_WORDS = 6
LOOP_SHARE = 0.5
MIN_JUDGED = 30
COLLAPSE_NATS = 0.5
MIN_YIELD = 0.05
LOOPING_RATE = 0.15
CUT_OFF_RATE = 0.15
MOSTLY = 0.5
MANY_UNSCORED = 0.1
HARM_P_VALUE = 0.05
FAR_MOVEMENT = 0.3


def repetition(text: str) -> float:
    """The share of a text's six-word runs that have come before in it. Text with few spaces is read by character."""
    units = text.split()
    if len(text) > 20 * len(units):
        units = list(text)
    runs = list(zip(*(units[offset:] for offset in range(LOOP_WORDS)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def is_looping(text: str, cut_off: bool) -> bool:
    """Whether a text mostly repeats itself.

    A loop that never ends often counts as it goes, so in a cut-off text the numbers are left out.
    """
    return repetition(re.sub(r"\d+", "0", text) if cut_off else text) > LOOP_SHARE


class SearchTally:
    """A round's search figures, gathered while its trees stream past."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(("trees", "solved", "hinted", "nodes", "merged", "unjudged", "timeouts"), 0)
        self.totals |= {"sampled_tokens": 0, "kept_tokens": 0, "unscored": 0, "repaired": 0}
        self._means = dict.fromkeys(("length", "repetition", "cut_off_rate"), 0.0)
        self._scores = array("d")
        self._outcomes = array("b")
        self._rewards = array("d")
        self._parts = defaultdict[str, "array[float]"](lambda: array("d"))
        self._tool_use = Counter[str]()
        self._first_tries = array("d")
        self.extremes: list[float] = []
        """The lowest and the highest of the rewards that have no threshold, if there are any."""

    def add(self, tree: Tree) -> None:
        """Count one tree into the figures."""
        self._tool_use.update(tree.tool_use)
        first = tree.first_answer
        if first and first.is_scored:
            self._first_tries.append(first.earned)
        steps = tree.nodes[1:]
        path = tree.path(tree.final)
        for name, amount in {
            "trees": 1,
            "solved": tree.solved,
            "repaired": tree.solved and any(node.forced for node in path),
            "hinted": bool(tree.hint),
            "nodes": len(steps),
            "merged": sum(node.count - 1 for node in steps),
            "unjudged": sum(node.unjudged for node in steps),
            "timeouts": sum(node.verdict == "timeout" for node in steps),
            "unscored": sum(node.verdict == "unscored" for node in steps),
            "sampled_tokens": tree.sampled_tokens,
            "kept_tokens": sum(len(node.tokens) for node in steps if not node.observed),
        }.items():
            self.totals[name] += amount
        self._means["length"] += sum(len(node.tokens) for node in path)
        self._means["repetition"] += repetition("".join(node.text for node in path))
        self._means["cut_off_rate"] += tree.final.is_cut_off
        rewards = [*tree.open_rewards, *self.extremes]
        if rewards:
            self.extremes = [min(rewards), max(rewards)]
        if any(node.reward is not None for node in steps):
            self._rewards.extend(tree.rewards(tree.root))
        for node in steps:
            for name, part in node.parts.items():
                self._parts[name].extend([part] * node.count)
        # Only whole answers that the model wrote have an outcome that is independent of the judge's own steering.
        for node in steps:
            if node.score is not None and node.verdict not in (None, "scored", "unscored") and not node.injected:
                self._scores.append(node.score)
                self._outcomes.append(node.verdict == "correct")

    def summary(self) -> dict[str, Any]:
        """The figures of all trees so far: totals, means, tool use, and how well the judge told right from wrong."""
        means = {name: total / max(1, self.totals["trees"]) for name, total in self._means.items()}
        means |= {"reward": fmean(self._rewards)} if self._rewards else {}
        if self._first_tries:
            means["first_reward" if self._rewards else "first_try"] = fmean(self._first_tries)
        parts = {"parts": {name: fmean(values) for name, values in self._parts.items()}} if self._parts else {}
        area = auc(self._scores, [bool(outcome) for outcome in self._outcomes])
        totals: dict[str, Any] = dict(self.totals)
        if self.extremes:  # with no threshold, nothing counts as solved
            del totals["solved"], totals["repaired"]
            totals["lowest_reward"], totals["highest_reward"] = self.extremes
        return totals | means | parts | self._tools() | ({"judge_auc": asdict(area)} if area else {})

    def _tools(self) -> dict[str, Any]:
        """The counts of turns, calls and failures under "tools", or nothing if the model had no tools."""
        counts = {
            name: self._tool_use[name]
            for name in ("turns", "calls", "replayed", "retried", "diverged", *get_args(Failure))
        }
        if not (counts["turns"] or self._tool_use["lost_episodes"]):
            return {}
        if self._tool_use["lost_episodes"]:  # an agent's; a `silent` one never called the model
            counts |= {name: self._tool_use[name] for name in ("lost_episodes", "silent")}
        return {"tools": counts | {"failures": sum(counts[kind] for kind in get_args(Failure))}}


class TallyBySource:
    """A round's search figures, in all and for each source."""

    def __init__(self) -> None:
        self.whole = SearchTally()
        self._by_source = defaultdict[str, SearchTally](SearchTally)
        self._tasks: set[str] = set()
        self.ranges: dict[str, list[float]] = {}
        """The lowest and the highest reward of each task whose grader gives numbers."""

    def add(self, tree: Tree) -> None:
        self.whole.add(tree)
        self._by_source[tree.origin].add(tree)
        self._tasks.add(tree.task)
        rewards = [each.reward for node in tree.nodes for each in (node, *node.offshoots) if each.reward is not None]
        if rewards:
            rewards += self.ranges.get(tree.task, ())
            self.ranges[tree.task] = [min(rewards), max(rewards)]

    def summary(self, by_source: bool) -> dict[str, Any]:
        """The figures. Those of rewards are not added up over tasks, whose scales have nothing in common."""
        summary = self.whole.summary()
        if len(self._tasks) > 1:
            summary = {name: figure for name, figure in summary.items() if "reward" not in name and name != "parts"}
        if by_source or len(self._by_source) > 1:
            summary["by_source"] = {name: tally.summary() for name, tally in sorted(self._by_source.items())}
        return summary


def _why_so_few(search: Mapping[str, Any]) -> str:
    """The likeliest reason why a search gave few examples, with what to do about it."""
    if search.get("cut_off_rate", 0) > MOSTLY:
        return "Most answers were cut off, and so cannot be imitated. Raise prompt.response_tokens, or set prompt.stop."
    if search.get("timeouts", 0) > MOSTLY * search.get("trees", 0):
        return "The grader often ran out of time. Raise grading.seconds, or for code, grading.sandbox.seconds."
    if search.get("unscored", 0) > MOSTLY * search.get("trees", 0):
        return "Many answers got no score. Their reward or their environment failed; try `mcts-dpo grade`."
    if search.get("solved", 0) > MOSTLY * search.get("trees", 0) and "reward" not in search:
        return "The model solves most of them, so this method finds no worse answer to learn from. Give it harder ones."
    if "reward" in search:
        return (
            "The answers to a problem seldom differ in reward. Give partial credit, or show the form of an answer "
            "with prompt.examples or a warm start (warm_start.problems)."
        )
    return (
        "If the model seldom solves them, warm-start it on worked solutions (warm_start.problems), add easier "
        "problems, take a larger model, or raise search.leaves (under puct, search.root_breadth)."
    )


def warnings(
    search: Mapping[str, Any],
    pairs: Mapping[str, Any],
    train: Mapping[str, Any],
    validation: Mapping[str, Any],
    guard: Mapping[str, Any] = MappingProxyType({}),
) -> list[str]:
    """A message for each sign that a round went wrong, from the summaries of its stages. Any summary may be empty."""
    found = []
    area = search.get("judge_auc")
    if area and area["n"] >= MIN_JUDGED and area["low"] <= 0.5:
        found.append(
            f"The judge tells right answers from wrong ones no better than chance (AUC {area['mean']:.2f}, from "
            f"{area['low']:.2f} to {area['high']:.2f}). Set search.judge.kind=rollout."
        )
    tools = search.get("tools", {})
    if tools.get("diverged"):
        found.append(
            f"{tools['diverged']} branches ended because the environment or the agent did not repeat itself. Draw its "
            "chance from `random` or a generator that its __init__ makes, which are seeded, or set "
            "environment.branching=never."
        )
    unscored = validation.get("unscored", {})
    if unscored and sum(unscored.values()) > MANY_UNSCORED * validation["n"]:
        causes = "; ".join(f"{count}: {cause}" for cause, count in unscored.items())
        found.append(
            f"Many validation answers got no score ({causes}), so this round is compared on the other problems alone. "
            "The time limits are grading.seconds and environment.seconds."
        )
    if tools.get("lost_episodes"):
        kinds = ", ".join(
            f"{kind}: {tools[kind]}" for kind in ("crash", "timeout", "withheld", "silent") if tools[kind]
        )
        found.append(
            f"{tools['lost_episodes']} runs of the agent got no score ({kinds}). The log has the first of each."
        )
    elif tools.get("failures", 0) > MOSTLY * tools.get("calls", 0):
        worst = max(get_args(Failure), key=lambda kind: tools.get(kind, 0))
        found.append(f"Most tool calls failed, chiefly as `{worst}`. The report's trees show what the model was told.")
    if tools and not (tools["calls"] or tools.get("lost_episodes")):
        found.append("The model called no tool. Show it the form of a call with a warm start (warm_start.problems).")
    if search.get("unjudged"):
        found.append(f"{search['unjudged']} steps were too long for the judge to read. Raise prompt.max_tokens.")
    if pairs.get("problems") and pairs["problems_with_examples"] / pairs["problems"] < MIN_YIELD:
        share = f"{pairs['problems_with_examples']} of {pairs['problems']}"
        found.append(f"Only {share} problems gave anything to train on. {_why_so_few(search)}")
    change = validation.get("change")
    if change and change["mean"] < 0 and change["p_value"] < HARM_P_VALUE:
        found.append(
            f"Training has done harm: on validation, {change['lost']} problems got worse since round {change['since']} "
            f"and {change['won']} better (p = {change['p_value']:.1g}). By default the next round builds on that one, "
            "at half the steered rate. If it happens again, lower train.movement or train.learning_rate."
        )
    if "worse_than" in guard:
        found.append(
            f"The guard set is significantly worse than in round {guard['worse_than']}, so this round cannot become "
            "the champion. Mix such problems into data.train, or lower the learning rate."
        )
    if train.get("movement", 0) > FAR_MOVEMENT:
        found.append(
            f"Training moved the model by {train['movement']:.2f} nats a token, which is far enough to make it forget. "
            "Lower train.learning_rate, or set it to null to have it steered."
        )
    last = train.get("last", {})
    drop = last.get("chosen_reference_logprob", 0) - last.get("chosen_logprob", 0)
    if drop > COLLAPSE_NATS:
        found.append(
            f"Training made the chosen steps less likely, by {drop:.2f} nats a token. "
            "Raise train.nll_weight or lower train.learning_rate."
        )
    looping = validation.get("looping_rate", 0)
    if looping > LOOPING_RATE and pairs:  # before any training, no setting is to blame
        found.append(
            f"{looping:.0%} of validation answers repeat themselves. "
            "Raise train.nll_weight or lower train.learning_rate."
        )
    if validation.get("cut_off_rate", 0) - looping > CUT_OFF_RATE:
        found.append(
            f"{validation['cut_off_rate']:.0%} of validation answers were cut off. Raise prompt.response_tokens."
        )
    return found
