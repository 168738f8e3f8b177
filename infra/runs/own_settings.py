"""Which of a run's sources are tasks of their own: those with `grading`, `environment` or `prompt` settings."""

from collections.abc import Iterable, Iterator

from infra.data import sources
from infra.runs.ledger import Ledger
from infra.runs.training_set import INTAKE
from mcts_core.config import Config, Source
from mcts_core.errors import UserError

USES = ("train", "validation", "test", "guard")


def _stored_sources(record: Ledger) -> Iterator[Source]:
    """Every source that the run has read. Its problems may be held out still, though the config has dropped it."""
    for manifest in record.manifests.values():
        if manifest.stage in ("prepare", INTAKE):
            for use in USES:
                yield from map(Source.model_validate, manifest.settings.get(f"data.{use}", ()))


def own_tasks(record: Ledger, config: Config, more: Iterable[Source] = ()) -> dict[str, Source]:
    """The sources that have settings of their own, by name.

    A problem knows only its source's name. So this raises `UserError` if one name stands for two sets of settings.
    """
    named: dict[str, Source] = {}
    for source in sources.expand([*_stored_sources(record), *config.data.sources, *more]):
        name = sources.source_name(source)
        first = named.setdefault(name, source)
        if first.own_settings != source.own_settings:
            raise UserError(
                f"the sources {first.source} and {source.source} are both called {name}, and differ in their "
                "grading, environment or prompt. Give each a `name`. A source that the run has read keeps its "
                "settings, so that its scores stay comparable; to change them, fork the run from @0"
            )
    return {name: source for name, source in named.items() if source.own_settings}
