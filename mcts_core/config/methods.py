"""The sections that name a method: `search`, a `judge` and `train`.

Each method has a class of settings in its own file, and is handed an instance of that class alone. The section takes
the keys of all its methods, so that a recipe keeps its values when a fork or a sweep names another method.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, create_model, model_validator

from mcts_core.config.built_in import JUDGES, OBJECTIVES, STRATEGIES
from mcts_core.config.effects import Changes, Free, Judges, Searches
from mcts_core.config.plugin_settings import as_declared
from mcts_core.config.search import JudgeSettings, StepSettings
from mcts_core.config.section import OneOrMany, Plugin, Section, one_of_or_address
from mcts_core.config.train import CHOOSY, TrainSettings
from mcts_core.learning.objectives.objective import Objective
from mcts_core.plugins import loading
from mcts_core.search.judges.judge import JudgeKind

EvalMode = Literal["greedy", "sample", "best_of_n", "search"]


def own_settings(table: Mapping[str, str]) -> dict[str, type[Section]]:
    """The class of settings that each of a table's methods reads."""
    return {name: loading.load(name, name, table).settings for name in table}


def _with_keys_of(table: Mapping[str, str], shared: type[Section]) -> Any:
    """A section with the `shared` settings, and with every key that one of the table's methods adds."""
    added: dict[str, Any] = {}
    for own in own_settings(table).values():
        for key in own.model_fields:
            if key not in shared.model_fields:
                added[key] = (own.model_fields[key].annotation, own.model_fields[key])
    return create_model(f"All{shared.__name__}", __base__=shared, **added)


if TYPE_CHECKING:  # so that code outside a method's file is checked against the shared settings alone
    _Search = StepSettings
    _Judge = JudgeSettings
    _Train = TrainSettings
else:
    _Search = _with_keys_of(STRATEGIES, StepSettings)
    _Judge = _with_keys_of(JUDGES, JudgeSettings)
    _Train = _with_keys_of(OBJECTIVES, TrainSettings)


class JudgeConfig(_Judge):
    @property
    def definition(self) -> JudgeKind:
        """The record that `kind` names. A user's file is imported for it."""
        found = loading.load(self.kind, "judge.kind", JUDGES)
        return found if isinstance(found, JudgeKind) else JudgeKind(found)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        # A user's plug-in is checked when a run starts, so that merely reading a config runs no one's code.
        if self.kind in JUDGES and (conflict := self.definition.conflict(self)):
            raise ValueError(conflict)
        return self


class BlindJudgeConfig(JudgeConfig):
    kind: Judges[Annotated[Plugin, one_of_or_address(JUDGES)]] = "self"
    """As `search.judge.kind`, but not `rollout` or `outcome`, which need the answer."""


class SearchConfig(_Search):
    judge: Searches[JudgeConfig] = JudgeConfig()


class TrainConfig(_Train):
    @property
    def definition(self) -> Objective:
        """The record that `objective` names. A user's bare function is taken for a loss on pairs, with a reference."""
        found = loading.load(self.objective, "train.objective", OBJECTIVES)
        return found if isinstance(found, Objective) else Objective(found, needs_reference=True)

    @property
    def own(self) -> TrainSettings:
        """These settings as the objective that they name is handed them."""
        if self.objective in OBJECTIVES:
            return self.narrowed_to(self.definition.settings)
        return as_declared(self, self.definition.settings, "train")

    @property
    def teacher_model(self) -> str | None:
        return self.definition.teacher(self) if self.definition.teacher else None

    @property
    def needs_reference(self) -> bool:
        needs = self.definition.needs_reference
        return needs(self) if callable(needs) else needs


class EvalConfig(Section):
    every: Annotated[PositiveInt, Changes("search", "train", when=CHOOSY, how="rounding")] = 1
    """Evaluate every this many rounds. Round 0 and the last round always are."""
    test: Free[Literal["best", "always"]] = "best"
    """Run the test sets on round 0 and the best round, or at every evaluation."""
    modes: Free[Annotated[list[EvalMode], OneOrMany]] = []
    """Modes to run on the test sets beside `greedy`."""
    samples: Annotated[PositiveInt, Changes("sample")] = 8
    """Samples a problem, for `sample` and `best_of_n`."""
    temperature: Annotated[PositiveFloat, Changes("sample")] = 0.8
    """Their temperature."""
    judge: Annotated[BlindJudgeConfig, Changes("judge")] = BlindJudgeConfig()
