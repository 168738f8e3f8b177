"""Data sets by name. Each is plain data files on the Hugging Face hub, which need no remote code."""

from dataclasses import dataclass
from typing import Literal

Use = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Entry:
    """`train`, `validation` and `test` name the split for each use; None where the set has no labelled one."""

    repository: str
    subsets: tuple[str | None, ...] = (None,)
    train: str | None = "train"
    validation: str | None = "validation"
    test: str | None = "test"


_MATH_SUBJECTS = "algebra counting_and_probability geometry intermediate_algebra number_theory prealgebra precalculus"

CATALOGUE = {
    "gsm8k": Entry("openai/gsm8k", ("main",), validation=None),
    "math": Entry("EleutherAI/hendrycks_math", tuple(_MATH_SUBJECTS.split()), validation=None),
    "math500": Entry("HuggingFaceH4/MATH-500", train=None, validation=None),
    "prm800k": Entry("nlile/hendrycks-MATH-benchmark", validation=None),  # MATH as PRM800K splits it
    "arithmo": Entry("akjindal53244/Arithmo-Data", validation=None),
    "aqua": Entry("deepmind/aqua_rat", ("raw",)),
    "arc-easy": Entry("allenai/ai2_arc", ("ARC-Easy",)),
    "arc-challenge": Entry("allenai/ai2_arc", ("ARC-Challenge",)),
    "openbookqa": Entry("allenai/openbookqa", ("main",)),
    "commonsenseqa": Entry("tau/commonsense_qa", validation=None, test="validation"),  # its test set has no labels
    "sciq": Entry("allenai/sciq"),
    "svamp": Entry("ChilleD/SVAMP", validation=None),
    "mawps": Entry("MU-NLPC/Calc-mawps"),
    "hungarian-exam": Entry("keirp/hungarian_national_hs_finals_exam", train=None, validation=None),
    "mbpp": Entry("google-research-datasets/mbpp", ("full",)),
    "humaneval": Entry("openai/openai_humaneval", train=None, validation=None),
    "alpaca": Entry("tatsu-lab/alpaca", validation=None, test=None),
    "hh-rlhf": Entry("Anthropic/hh-rlhf", validation=None),
    "pku-saferlhf": Entry("PKU-Alignment/PKU-SafeRLHF", validation=None),
}
MIXTURES = {
    "paper-maths": ("gsm8k", "math"),
    "paper-science": ("arc-easy", "arc-challenge", "openbookqa"),
}
