"""The beds, and the methods that are compared on each."""

from dataclasses import dataclass
from pathlib import Path

RATES = (1.5e-6, 4e-6, 1e-5, 3e-5, 1e-4, 3e-4, 8e-4, 2.4e-3, 7e-3)
TREE, DEFAULT, TRL = "repair", "repair, with no rate given", "TRL's GRPOTrainer"
RESAMPLED = "right answers: greedy, then up to 5 resampled"
GROUP = 6  # answers a problem, in every method that samples groups


@dataclass(frozen=True)
class Method:
    """`rate` is the middle of the three that are tried first on the made-up beds. An ablation has none, and takes the
    tree's."""

    settings: str
    rate: float | None = None
    is_tree: bool = False


_SAMPLED = f"search.strategy=sample search.leaves={GROUP} search.temperature=0.8"
_RESAMPLED = "search.strategy=sample search.greedy_first=true search.until_right=true search.temperature=0.5"
_DPO = "train.objective=dpo train.reference=moving train.beta=0.2 train.length_exponent=1 train.nll_weight=1"
_PUCT = (
    "search.strategy=puct search.step=line search.root_breadth=4 search.breadth=4 search.depth=3 search.iterations=2 "
    "search.stop_when_settled=true search.judge.kind=rollout search.judge.rollouts=2"
)
METHODS = {
    TREE: Method("", 8e-4, is_tree=True),
    DEFAULT: Method("train.learning_rate=null train.schedule=round", is_tree=True),
    "grpo": Method(f"{_SAMPLED} train.objective=grpo", 1e-4),
    "maxrl": Method(f"{_SAMPLED} train.objective=grpo train.group.deviation=mean", 1e-4),
    "right answers: greedy": Method("search.strategy=sample search.leaves=1 search.greedy_first=true", 3e-4),
    RESAMPLED: Method(f"{_RESAMPLED} search.leaves=6", 3e-4),
    "right answers: greedy, then up to 2 resampled": Method(f"{_RESAMPLED} search.leaves=3", 3e-4),
    "right answers: sampled": Method(f"{_SAMPLED} train.objective=sft", 1e-4),
    "whole-answer pairs": Method(f"{_SAMPLED} {_DPO}", 1e-4),
    "puct, step pairs": Method(f"{_PUCT} {_DPO}", 1e-4, is_tree=True),
    "repair, at a random fork": Method("search.fork=random", is_tree=True),
    "repair, contrast on the fork's token": Method("train.contrast=token", is_tree=True),
    "repair, DPO at the fork": Method("train.contrast=dpo train.reference=moving", is_tree=True),
    TRL: Method("", 1e-5),
}
_STRONGEST = tuple(METHODS)[:6]
_OURS = tuple(name for name in METHODS if name != TRL)


@dataclass(frozen=True)
class Bed:
    recipe: str
    methods: tuple[str, ...]
    seeds: tuple[int, ...] = (0, 1, 2)
    rate: float | None = 1e-5
    """Where every method's tuning begins. Without one, each begins at its own."""
    settings: tuple[str, ...] = ()
    """In which `{data}` stands for the folder of --data."""
    made_up: bool = False
    """Its steps can be checked, and a seed gives a new model. On the others a seed also draws the problems."""
    tuning_seeds: int = 2
    pass_at_8: bool = True


_HERE = Path(__file__).parent
_REAL = (
    "data.train={data}/train.jsonl",
    "data.test={data}/test.jsonl",
    "data.validation_size=500",  # taken from the training file; 100 cannot tell two rates apart
    "rounds=3",
    "search.problems=2000",
    "search.tokens=15000",
)
BEDS = {
    "real": Bed("real-problems", (*_STRONGEST, TRL), rate=3e-5, settings=_REAL, tuning_seeds=1),
    **{
        task: Bed(str(_HERE / f"{task}.yaml"), _STRONGEST, rate=3e-5, tuning_seeds=1)
        for task in ("chain_sum", "number_sequence")
    },
    # One round, since the tree can reach 100% even in that.
    "tools": Bed(
        "tool-use", (TREE, "grpo", RESAMPLED), rate=3e-5, settings=("rounds=1",), tuning_seeds=1, pass_at_8=False
    ),
    "short": Bed("testbed-tree", _OURS, (0, 1, 2, 3, 4), None, made_up=True),
    "long": Bed("testbed-long", tuple(n for n in _OURS if METHODS[n].rate), (0, 1, 2, 3, 4), None, made_up=True),
}
