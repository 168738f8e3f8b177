"""The class of settings that a user's strategy, judge or objective declares as `settings=`."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from mcts_core.config.loading import flatten, validate
from mcts_core.config.section import Section
from mcts_core.plugins import loading
from mcts_core.plugins.finding import is_address, source_file

Whole = TypeVar("Whole", bound=Section)


def declared_defaults(chooser: str, name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of our `defaults` that the plug-in `name` declares otherwise, by dotted key. The plug-in is imported."""
    if not (is_address(name) and source_file(name)):
        return {}
    if (declared := getattr(loading.load(name, chooser), "settings", None)) is None:
        return {}
    own = flatten(declared.model_construct().model_dump(mode="json"), f"{chooser.rpartition('.')[0]}.")
    return {key: value for key, value in own.items() if key != chooser and defaults.get(key, value) != value}


def as_declared(section: Whole, declared: type[Section], key: str) -> Whole:
    """The config's section `key`, as the plug-in reads it. The settings that it adds are taken from `options`."""
    if isinstance(section, declared):
        return section
    values, added = dict(section), declared.model_fields.keys() - type(section).model_fields.keys()
    own = {name: value for name, value in values["options"].items() if name in added}
    values |= own | {"options": {name: value for name, value in values["options"].items() if name not in added}}
    validate(declared, {name: value for name, value in values.items() if name in declared.model_fields}, f"{key}.")
    return cast(Whole, validate(_joined(type(section), declared), values, f"{key}."))


@functools.cache
def _joined(whole: type[Section], declared: type[Section]) -> type[Section]:
    bases = (declared,) if issubclass(declared, whole) else (whole, declared)
    return type(declared.__name__, bases, {"__module__": __name__})
