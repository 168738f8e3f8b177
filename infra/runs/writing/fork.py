"""Taking over another run's finished stages. Their files are copied, or linked on one disk, so a run stands alone."""

import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from pathlib import Path

from infra import models
from infra.data import sources
from infra.runs.ledger import write_header
from infra.runs.manifest import FORMAT, Header, Manifest, Origin, manifest_key
from infra.runs.record import RunRecord
from infra.runs.training_set import TrainingSet
from infra.runs.writing.fingerprints import differences, edited_sources, same_circumstances, work_of
from infra.runs.writing.writer import Writer
from infra.store.disk import link_or_copy
from infra.store.sealed import seal
from mcts_core import records
from mcts_core.config import Config
from mcts_core.config.readers import is_for_good, read_by
from mcts_core.errors import UserError


def holds(source: RunRecord, manifest: Manifest, config: Config, known: Mapping[str, Manifest]) -> bool:
    """Whether a run with this config and the `known` stages would make the very stage that `source` has."""
    inputs = {name: known[name].fingerprint for name in manifest.inputs if name in known}
    return (
        manifest.stage != "retired"
        and (config.searches or manifest.stage != "search")
        and inputs == manifest.inputs
        and source.stored_files(manifest) == manifest.files
        and not differences(source, manifest, config)
        and same_circumstances(source, manifest, config)
        and (manifest.stage == "intake" or not _edited_files(manifest))  # the next intake finds what is newer
    )


def _edited_files(manifest: Manifest) -> list[str]:
    """The local files that a stage read, and that have changed since."""
    return [*sources.edited(manifest.details.get("sources", {})), *_edited_model(manifest)]


def _edited_model(manifest: Manifest) -> list[str]:
    """The folder of the model that a run was given, if its weights have changed since."""
    folder, weights = Path(manifest.details.get("model", "")), manifest.details.get("weights")
    return [str(folder)] if weights and folder.is_dir() and models.weights_fingerprint(folder) != weights else []


def borrow(writer: Writer, siblings: Iterable[RunRecord], names: Iterable[str]) -> None:
    """Copy these stages from a sibling, where it has made them as this run would.

    A sibling that differs in a setting for speed is there to be timed, and so lends nothing that depends on it.
    """
    for name, other in product(names, siblings):
        found = other.manifests.get(name)
        if not found:
            continue
        work = work_of(found.round, found.stage)
        is_alike = read_by(writer.config, work, "speed") == read_by(other.config, work, "speed")
        if is_alike and holds(other, found, writer.config, writer.record.manifests):
            copy_stages(other, writer, [found])


def copy_stages(source: RunRecord, writer: Writer, manifests: Iterable[Manifest]) -> None:
    """Copy finished stages into the writer's run, whose lease must be held. Each one's manifest goes last."""
    run = writer.record
    for manifest in manifests:
        if manifest.name in run.manifests:
            continue
        files, scratch = source.stored_files(manifest), writer.scratch.folder("copies")
        there = source.files.get(manifest.folder, files)
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as here:
            for name in files:
                link_or_copy(there / name, Path(here, name))
            run.files.put(Path(here), manifest.folder)
        source.files.cache.let_go()
        writer.leases.confirm()
        run.store.write(manifest_key(manifest.name), seal(records.dump(manifest)))
    run.refresh()


def fork(parent: RunRecord, number: int, writer: Writer, regrade: Callable[[Manifest], bool]) -> None:
    """Give the writer's run the parent's rounds before `number`, and those stages of that round that still hold.

    An earlier evaluation that the new settings would score otherwise goes to `regrade`. Failing that, it is made
    again if its round's weights are stored, and else the round no longer competes.
    """
    run = writer.record
    origin = Origin(run=parent.address, id=parent.header["id"], round=number, copied=False)
    if run.header:
        before = run.header.get("fork")
        if not before or (before["id"], before["round"]) != (origin["id"], number):
            raise UserError(f"{run.address} already holds another run; give --out an empty or new place")
        if before["copied"]:
            return
    else:
        writer.check()
    stages, outdated = _stages_for(parent, number, writer.config)
    with writer.holding("run"):
        header = Header(format=FORMAT, id=secrets.token_hex(8), created=time.time(), fork=origin)
        header["implied"] = parent.header["implied"]
        if "recipes" in parent.header:
            header["recipes"] = parent.header["recipes"]
        # An attempt that was cut off may have had other settings.
        for manifest in list(run.manifests.values()):
            if manifest not in stages:
                run.store.remove(manifest_key(run.manifests.pop(manifest.name).name))
        run.header = header | run.header | {"config": writer.config.model_dump(mode="json")}
        run.header["plugins"] = writer.plugins.keep(writer.config)
        write_header(run.store, run.header)
        copy_stages(parent, writer, stages)
        owed = {manifest.round for manifest in outdated if not regrade(manifest) and run.has_weights(manifest.round)}
        run.header |= {"fork": origin | {"copied": True}, "owed": sorted(owed)}
        write_header(run.store, run.header)


def _stages_for(parent: RunRecord, number: int, config: Config) -> tuple[list[Manifest], list[Manifest]]:
    """The stages to copy, and the earlier evaluations that no longer hold."""
    has_begun = any(manifest.round == number for manifest in parent.manifests.values())
    if not (has_begun or number - 1 in parent.rounds):
        raise UserError(f"{parent.address} has not come to round {number}; it has {parent.rounds or 'none yet'}")
    if config.rounds < number:
        raise UserError(f"a fork from round {number} needs rounds of at least {number}")
    earlier = {name: manifest for name, manifest in parent.manifests.items() if manifest.round < number}
    changed = {name: differences(parent, manifest, config) for name, manifest in earlier.items()}
    fixed = {key: text for found in changed.values() for key, text in found.items() if is_for_good(key)}
    for manifest in earlier.values():
        fixed |= edited_sources(manifest)
    if fixed:
        raise UserError(f"earlier rounds depend on {', '.join(fixed.values())}; fork from an earlier round, or from @0")
    if number and (model := _edited_model(parent.require(0, "prepare"))):
        raise UserError(f"{model[0]} has changed since {parent.address} began; restore it, or fork from @0")
    outdated = [manifest for name, manifest in earlier.items() if manifest.is_evaluation and changed[name]]
    kept = {name: manifest for name, manifest in earlier.items() if manifest not in outdated}
    if number and "data.train" in differences(parent, TrainingSet(parent, number).latest, config):
        return list(kept.values()), outdated  # the round would draw other problems
    for manifest in sorted(parent.manifests.values(), key=lambda manifest: manifest.place):
        if manifest.round == number and holds(parent, manifest, config, kept):
            kept[manifest.name] = manifest
    return list(kept.values()), outdated
