"""Which settings a config's work reads: from each setting's marks, and the methods that the config names."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mcts_core.config.built_in import JUDGES, OBJECTIVES, STRATEGIES
from mcts_core.config.effects import AS_ITS_SECTION, Changes, When, Work
from mcts_core.config.environment import AGENT_DEFAULTS
from mcts_core.config.history import fill_in
from mcts_core.config.loading import flatten, validate
from mcts_core.config.methods import own_settings
from mcts_core.config.plugin_settings import declared_defaults
from mcts_core.config.root import Config
from mcts_core.config.section import NAMES_CODE, as_list
from mcts_core.plugins.finding import is_address

# The settings that choose a method. Each stands in the section whose settings that method reads.
CHOOSERS = {
    "search.strategy": STRATEGIES,
    "search.judge.kind": JUDGES,
    "eval.judge.kind": JUDGES,
    "train.objective": OBJECTIVES,
}


@dataclass(frozen=True)
class Setting:
    key: str
    field: FieldInfo
    marks: list[Changes]
    chooser: str | None = None
    """If only some methods read it: the setting that chooses among them."""
    readers: tuple[str, ...] = ()
    """Those methods. A user's own is taken to read its whole section."""

    @property
    def conditions(self) -> list[When]:
        return [entry for entry in self.field.metadata if isinstance(entry, When)]

    def why_unread(self, config: Config) -> str | None:
        """What keeps this config's methods from reading it, whatever the work."""
        if self.chooser:
            chosen, section = operator.attrgetter(self.chooser)(config), self.chooser.rpartition(".")[0]
            if chosen in CHOOSERS[self.chooser] and chosen not in self.readers:
                return f"is read only under {self.chooser}={' or '.join(self.readers)}"
            if section == "train" and self.key.removeprefix("train.") in config.train.definition.ignores(config.train):
                return f"is of no use to train.objective={chosen} as it is set"
        return next((f"is read only {when.words}" for when in self.conditions if not when.holds(config)), None)

    def changes(self, config: Config, work: Collection[Work], how: str = "result") -> bool:
        marks = [mark for mark in self.marks if mark.how == how and set(mark.work) & set(work)]
        return any(not mark.when or mark.when.holds(config) for mark in marks) and not self.why_unread(config)


def settings_of(model: type[BaseModel], prefix: str = "", outer: Collection[Changes] = ()) -> Iterator[Setting]:
    for name, field in model.model_fields.items():
        marks = [entry for entry in field.metadata if isinstance(entry, Changes)]
        if isinstance(field.default, BaseModel):
            yield from settings_of(type(field.default), f"{prefix}{name}.", marks)
        else:
            key = prefix + name
            yield Setting(key, field, list(outer) if AS_ITS_SECTION in marks else marks, *_readers(key))


def _readers(key: str) -> tuple[str | None, tuple[str, ...]]:
    for chooser, table in CHOOSERS.items():
        section = chooser.rpartition(".")[0]
        if key.startswith(f"{section}."):
            name = key.removeprefix(f"{section}.").partition(".")[0]
            readers = tuple(method for method, own in own_settings(table).items() if name in own.model_fields)
            if len(readers) < len(table):
                return chooser, readers
    return None, ()


@functools.cache
def all_settings() -> dict[str, Setting]:
    return {setting.key: setting for setting in settings_of(Config)}


def values_of(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))


def with_values(config: Config, changes: Mapping[str, Any]) -> Config:
    return validate(Config, fill_in({}, values_of(config) | dict(changes)))


def defaults_of_methods(config: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that the config's plug-ins declare. A run that has `stored` one of them keeps its own values."""
    values, found = values_of(config), dict[str, Any]()
    for chooser in CHOOSERS:
        declared = declared_defaults(chooser, values[chooser], Config.defaults())
        is_in_use = stored.get(chooser) == values[chooser]
        found |= {key: stored.get(key, default) if is_in_use else default for key, default in declared.items()}
    for name, default in AGENT_DEFAULTS.items() if config.environment.agent else ():
        found[f"environment.{name}"] = stored[f"environment.{name}"] if stored.get("environment.agent") else default
    return found


def read_by(config: Config, work: Collection[Work], how: str = "result") -> dict[str, Any]:
    """The settings that change this work, with their values."""
    settings = all_settings()
    return {key: value for key, value in values_of(config).items() if settings[key].changes(config, work, how)}


def is_for_good(key: str) -> bool:
    """Whether a fork, which keeps its earlier rounds, must keep this setting too."""
    return key in all_settings() and any(mark.for_good for mark in all_settings()[key].marks)


def unread(config: Config) -> Mapping[str, str]:
    """The settings that nothing under this config reads, and why not."""
    idle: set[Work] = set() if config.searches else {"search", "tree"}
    if "search" in config.eval.modes:
        idle.discard("tree")
    found = {}
    for key, setting in all_settings().items():
        marks = [mark for mark in setting.marks if mark.how == "result" and mark.work]
        active = [mark for mark in marks if not mark.when or mark.when.holds(config)]
        if marks and not active:
            found[key] = f"is read only {marks[0].when and marks[0].when.words}"
        elif active and all(set(mark.work) <= idle for mark in active):
            found[key] = "is read only by rounds that search"
        elif reason := setting.why_unread(config):
            found[key] = reason
    return found


def _names_in(item: Any) -> list[str]:
    """A plug-in's name, or all that a data source names: itself, and its own grader and tools."""
    if not isinstance(item, dict):
        return [item]
    grading, environment = item.get("grading", {}), item.get("environment", {})
    own = (grading.get("function"), environment.get("tools"), environment.get("factory"), environment.get("agent"))
    return [item["source"], *(name for names in own for name in as_list(names))]


def plugins_in(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """The addresses of users' plug-ins among dotted settings, by setting."""
    found = {}
    for key, value in settings.items():
        if key in all_settings() and NAMES_CODE in all_settings()[key].field.metadata:
            names = [name for item in as_list(value) for name in _names_in(item)]
            found[key] = list(filter(is_address, names))
    return {key: addresses for key, addresses in found.items() if addresses}
