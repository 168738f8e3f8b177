"""Which columns play which role. A data set's schema is one line here."""

import functools
import re
from dataclasses import dataclass

from mcts_core.config.data import Kind
from mcts_core.errors import UserError
from mcts_core.problems.files import column_key
from mcts_core.problems.types import LETTERS


@dataclass(frozen=True)
class Schema:
    """Applies to a row that has all of `marks`. A dotted name reaches into a nested field."""

    marks: str
    roles: dict[str, str]
    kind: Kind | None = None


# Column names are in the form that `column_key` gives. Roles that a schema leaves out are found by their usual names.
SCHEMAS = {
    "MBPP": Schema("testlist code", {"solution": "code", "tests": "testlist"}, "code"),
    "HumanEval": Schema("prompt entrypoint test", {"solution": "canonicalsolution", "tests": "test"}, "code"),
    "APPS, TACO": Schema("question inputoutput", {"tests": "inputoutput", "solution": "solutions"}, "code"),
    "CodeContests": Schema(
        "description publictests",
        {"question": "description", "tests": "publictests", "solution": "solutions", "id": "name"},
        "code",
    ),
    "LiveCodeBench": Schema(
        "questioncontent publictestcases", {"question": "questioncontent", "tests": "publictestcases"}, "code"
    ),
    "KodCode": Schema("question solution test", {"tests": "test"}, "code"),
    "verl, DAPO": Schema(
        "prompt rewardmodel.groundtruth",
        {
            "question": "prompt",
            "answer": "rewardmodel.groundtruth",
            "subject": "datasource",
        },
    ),
    "NuminaMath, OpenR1": Schema("problem problemtype questiontype", {}),
    "GPQA": Schema("incorrectanswer1 correctanswer subdomain", {"subject": "subdomain", "id": "recordid"}, "choice"),
    "PRM800K": Schema(
        "question.problem",
        {
            "question": "question.problem",
            "answer": "question.groundtruthanswer",
            "solution": "question.groundtruthsolution",
        },
    ),
    "ARC, OpenBookQA, CommonsenseQA": Schema(
        "question.stem", {"question": "question.stem", "choices": "question.choices"}
    ),
    "SciQ": Schema("distractor1 correctanswer", {"answer": "correctanswer", "solution": "", "context": ""}, "choice"),
    "MAWPS": Schema("squestion lsolutions", {"question": "squestion", "answer": "lsolutions", "id": "iindex"}),
    "hh-rlhf": Schema("chosen rejected", {"question": "chosen", "answer": ""}, "open"),
    "PKU-SafeRLHF": Schema("prompt response0", {"answer": ""}, "open"),
    "FeedbackQA": Schema("question feedback.rating", {"answer": ""}, "open"),
}

# For each role, its usual names. Those after the bar count only where none before it is present.
USUAL_NAMES = {
    "question": "question problem questionstem questiontext problemtext | prompt query instruction task | input text q"
    " | messages conversations conversation",
    "context": "body passage context",
    "answer": "answer answerkey finalanswer correctanswer goldanswer groundtruth expectedanswer"
    " | correct gold target expected expectedoutput | label output result response a",
    "solution": "solution workedsolution | rationale reasoning explanation steps",
    "choices": "choices options",
    "tests": "tests testlist asserts testcases unittests",
    "setup": "setup testsetupcode testimports",
    "id": "id uniqueid taskid problemid questionid",
    "starter": "startercode",
    "validity": "problemisvalid",
    "group": "group groupid",
    "subject": "subject | type category topic",
    "level": "level | difficulty",
}
DIALOGUES = ("messages", "conversations", "conversation")
OPTION_COLUMNS = [
    [prefix + label for label in labels]
    for prefix in ("option", "choice", "answer", "op", "ending", "")
    for labels in (LETTERS.lower(), "0123456789", [str(n) for n in range(1, 11)])
    if prefix or labels[0] == "a"
]
KNOWN_COLUMNS = frozenset(
    {name for names in USUAL_NAMES.values() for name in names.split() if name != "|"}
    | {name for schema in SCHEMAS.values() for name in [*schema.marks.split(), *schema.roles.values()] if name}
    | {name for names in OPTION_COLUMNS for name in names}
    | {"kind", "distractor2", "distractor3", "incorrectanswer1", "incorrectanswer2", "incorrectanswer3"}
)


@dataclass(frozen=True)
class Layout:
    columns: dict[str, str]
    option_columns: list[str]
    kind: Kind | None
    distractors: tuple[str, ...] = ()
    """The columns that hold wrong options."""
    is_published: bool = False
    """Whether it is a public set's. A user cannot mend such a set, so its odd rows are left out and counted."""


@functools.lru_cache(256)
def recognise(present: frozenset[str], mapping: tuple[tuple[str, str], ...] = (), only_prompt: bool = False) -> Layout:
    """The role of each column. Raises `UserError` where two could play a role that shapes the prompt or the grade.

    With `only_prompt`, a user's code reads the other columns by their own names, so such a role is left to none.
    """
    mapped = {role: column_key(name) for role, name in mapping}
    for role, name in mapping:
        if mapped[role] not in present:
            raise UserError(f"the column `{name}` is not among {sorted(present)}")
    schema = next((s for s in SCHEMAS.values() if present.issuperset(s.marks.split())), Schema("", {}))
    columns = schema.roles | mapped
    if columns.get("answer") == "rewardmodel.groundtruth" and "extrainfo.answer" in present:
        columns.setdefault("solution", "extrainfo.answer")
    if columns.get("answer") == "rewardmodel.groundtruth" and "rewardmodel.groundtruth.target" in present:
        columns["answer"] = "rewardmodel.groundtruth.target"  # Search-R1's accepted answers
    if columns.get("question") == "chosen" and "prompt" in present:
        columns["question"] = "prompt"
    options = next((names for names in OPTION_COLUMNS if present.issuperset(names[:2])), [])
    options = [name for name in options if name in present]
    free = present - {*columns.values(), *options} - {name.partition(".")[0] for name in columns.values()}
    for role, tiers in USUAL_NAMES.items():
        for tier in tiers.split("|") if role not in columns else ():
            if found := [name for name in tier.split() if name in free]:
                is_doubtful = len(found) > 1 and role in ("question", "answer", "context", "choices")
                if is_doubtful and not only_prompt:
                    raise UserError(f"{found} could each be the {role}; choose with columns={{{role}: {found[0]}}}")
                columns[role] = "" if is_doubtful else found[0]
                break
    if "question" not in columns:
        raise UserError(f"none of {sorted(present)} is known as a question; map it with columns={{question: NAME}}")
    if columns["question"] == "instruction" and "input" in free:
        columns.setdefault("detail", "input")
    # A file of nothing but questions, such as the Hungarian exam, has nothing to grade against.
    only_questions = present <= {columns["question"], columns.get("id")} and columns["question"] not in DIALOGUES
    kind = schema.kind or ("open" if only_questions else None)
    distractors = sorted(name for name in present if re.fullmatch(r"(?:distractor|incorrectanswer)\d", name))
    return Layout(
        {role: name for role, name in columns.items() if name}, options, kind, tuple(distractors), bool(schema.marks)
    )
