"""What a run's store says about itself: its header, and one manifest a finished stage."""

import re
from dataclasses import dataclass, field
from typing import Any, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from infra.store.files import StoredFile
from mcts_core.config.effects import Work
from mcts_core.seeds import fingerprint

FORMAT = 2
# The stages that later ones are made from, in their order within a round, each with the work whose settings it reads.
STAGES: dict[str, list[Work]] = {
    "prepare": ["prepare"],
    "intake": ["prepare"],
    "search": ["search", "tree"],
    "pairs": ["pairs"],
    "train": ["train"],
}
SAVE = "save"  # the stage that stores a round's weights. It can be removed, and made again.
REMOVED = "removed"  # a file in a save's folder, which says that its manifest is gone on purpose
HEADER, HEADER_COPY = "run.json", "run.copy.json"
_EVALUATION = r"eval-[\w.-]+-(?:greedy|[0-9a-f]{8})"
_MANIFEST_KEY = re.compile(rf"commits/(\d{{4,}}/(?:{'|'.join(STAGES)}|{SAVE}|retired|{_EVALUATION}))\.json")
ATTEMPT = re.compile("[0-9a-f]{8}")  # the name of the folder that holds one attempt's files
EXAMPLES, HELD_OUT, PTX_EXAMPLES = "examples.jsonl", "held_out.jsonl", "lessons.jsonl"  # the files of a pairs stage


class KeptPlugin(TypedDict):
    """What a run records of a user's plug-in, of which it keeps a copy."""

    checksum: str
    file: str
    """Where it was on the machine that started the run."""
    imports: NotRequired[dict[str, str]]
    """The checksums of the user's modules that it imports, by name."""


class Origin(TypedDict):
    """Where a fork came from. Its rounds before `round` keep the settings that they had there."""

    run: str
    id: str
    round: int
    copied: bool


class Header(TypedDict, total=False):
    """What a run says about itself as a whole, in `run.json`. It is empty where there is no run yet."""

    format: int
    id: str
    created: float
    config: dict[str, Any]
    """What the run last ran with."""
    recipes: dict[str, Any]
    """The shipped recipes, as the run first read them."""
    implied: dict[str, Any]
    """What a setting is unless it is set: its default when the run began, or if it is newer, its old behaviour."""
    plugins: dict[str, KeptPlugin]
    fork: Origin
    redone: int
    """How often rounds have been dropped. MLflow cannot forget figures, so it then starts afresh."""
    owed: list[int]
    """Rounds that have lost an evaluation, which is made again though later rounds have begun."""
    taken_at: float
    """When the latest command began to advance it."""
    has_copy: bool
    sweep: str
    """The folder of the sweep that it belongs to."""


@with_config(ConfigDict(extra="allow"))
class Details(TypedDict, total=False):
    """The facts about a stage that later stages need, and that are shown to no one. Each stage has some."""

    # prepare: a hub name and its revision, or a folder and its weights' fingerprint; and local files' checksums
    model: str
    revision: str
    weights: str
    sources: dict[str, str]
    # prepare and intake: those files' sizes, where each source lies, and the keys of questions that have two answers
    sizes: dict[str, int]
    places: dict[str, str]
    conflicts: list[str]
    # intake: the files that could never be read, and so have given no problem
    unread: list[str]
    # search, in a run of several tasks: the lowest and the highest reward of each
    ranges: dict[str, list[float]]
    # train: the fingerprint of the teacher's weights
    teacher: str
    # search and train: the round whose weights this one builds on, and the one whose weights sampled
    start: int
    sampled_by: int
    # train; a save has its layout and probe too
    first_update: int
    next_update: int
    layout: dict[str, Any]
    packed: bool
    reward: bool
    probe: dict[str, Any] | None
    # the warm start: the places of its problems in the frozen order, unless they are the first ones
    taken: list[int]
    # every stage: what it ran on, and with which of the settings that may change in the course of a run
    hardware: str
    circumstances: dict[str, Any]
    # every stage: when its command began; and spans in which it computed, as start, end and the seconds of work in it
    taken_at: float
    busy: list[list[float]]
    # evaluate
    set: str
    mode: str


@dataclass(frozen=True)
class Manifest:
    """A finished stage. Writing this one small file is the commit."""

    format: int
    """The version of the store's format that it was written in."""
    round: int
    stage: str
    """Its name within the round, such as `search` or `eval-validation-greedy`."""
    settings: dict[str, Any]
    """The settings that its result depends on."""
    inputs: dict[str, str]
    """The fingerprints of the stages that it read."""
    folder: str
    """Where its files are in the store."""
    files: dict[str, StoredFile]
    """Their checksums and sizes, by their paths within that folder."""
    summary: dict[str, Any]
    """Its figures, as `status --json` and MLflow show them."""
    seconds: float
    """How long it took."""
    time: float
    """When it was committed, in Unix time."""
    details: Details = field(default_factory=Details)

    @property
    def name(self) -> str:
        return stage_name(self.round, self.stage)

    @property
    def place(self) -> tuple[int, int]:
        return place_of(self.name)

    @property
    def is_evaluation(self) -> bool:
        return "set" in self.details

    @property
    def stands_aside(self) -> bool:
        """Whether it is an extra evaluation, whose settings are part of its name and so bind no later command."""
        return self.is_evaluation and not self.stage.endswith("-greedy")

    def has(self, name: str) -> bool:
        """Whether it has a file or a folder of this name."""
        return any(file == name or file.startswith(f"{name}/") for file in self.files)

    @property
    def fingerprint(self) -> str:
        """A hash of its settings, inputs and files. The stages that are made from it record this."""
        return fingerprint(self.settings, self.inputs, {name: file.sha256 for name, file in self.files.items()})


def stage_name(number: int, stage: str) -> str:
    return f"{number:04}/{stage}"


def place_of(name: str) -> tuple[int, int]:
    """A stage's round, and how far into the round it comes. Saves and scores come last: nothing needs them."""
    number, _, stage = name.partition("/")
    return int(number), list(STAGES).index(stage) if stage in STAGES else len(STAGES)


def evaluation_stage(test_set: str, mode: str = "greedy") -> str:
    return f"eval-{test_set}-{mode}"


def manifest_key(name: str) -> str:
    return f"commits/{name}.json"


def stage_of(key: str) -> str | None:
    """The name of the stage whose manifest has this key. None for a stray file."""
    found = _MANIFEST_KEY.fullmatch(key)
    return found[1] if found else None
