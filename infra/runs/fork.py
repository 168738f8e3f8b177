"""Starting a run from another's finished stages. Their files are copied, or linked on one disk, so it stands alone."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from infra.runs.ledger import write_header
from infra.runs.manifest import FORMAT, Manifest, Origin, manifest_key
from infra.runs.record import RunRecord
from infra.runs.run import Run
from infra.runs.settings import FIXED_IN_A_FORK, differences
from infra.store.sealed import seal
from mcts_core import records
from mcts_core.config import Config
from mcts_core.errors import UserError


def reusable(source: RunRecord, config: Config, last: int, known: Iterable[Manifest] = ()) -> list[Manifest]:
    """The source's stages up to round `last` that this config would make alike, given the `known` ones."""
    have, found = {manifest.name: manifest.fingerprint for manifest in known}, []
    candidates = [m for m in source.manifests.values() if m.round <= last and m.stage != "retired"]
    candidates = [m for m in candidates if source.stored_files(m) == m.files and not differences(m, config)]
    while ready := [m for m in candidates if m.name not in have and m.inputs.items() <= have.items()]:
        have |= {manifest.name: manifest.fingerprint for manifest in ready}
        found += ready
    return found


def copy_stages(source: RunRecord, run: Run, manifests: Iterable[Manifest]) -> None:
    """Into a run whose lease is held. A stage counts only once its files are there."""
    for manifest in manifests:
        if manifest.name in run.manifests:
            continue
        files, scratch = source.stored_files(manifest), run.scratch.folder("copies")
        there = source.files.get(manifest.folder, files)
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as here:
            for name in files:
                _link_or_copy(there / name, Path(here, name))
            run.files.put(Path(here), manifest.folder)
        source.files.cache.let_go()
        run.confirm_leases()
        run.store.write(manifest_key(manifest.name), seal(records.dump(manifest)))
    run.refresh()


def _link_or_copy(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, to)
    except OSError:  # another disk, or one without links
        shutil.copyfile(file, to)


def fork(parent: RunRecord, number: int, run: Run) -> None:
    """Give `run` the parent's rounds before `number` as they are, and those stages of that round that still hold."""
    origin = Origin(run=parent.address, id=parent.header["id"], round=number, copied=False)
    if run.header:
        before = run.header.get("fork")
        if not before or (before["id"], before["round"]) != (origin["id"], number):
            raise UserError(f"{run.address} already holds another run; give --out an empty or new place")
        if before["copied"]:
            return
    else:
        run.check()
    stages = _stages_for(parent, number, run.config)
    with run.holding("run"):
        inherited = {key: value for key, value in parent.header.items() if key in ("recipes", "implied")}
        own = {"format": FORMAT, "id": secrets.token_hex(8), "created": time.time(), "fork": origin}
        run.header = inherited | own | run.header | {"config": run.config.model_dump(mode="json")}  # type: ignore[assignment]
        run.header["plugins"] = run.plugins.keep(run.config)
        write_header(run.store, run.header)
        copy_stages(parent, run, stages)
        run.header["fork"] = origin | {"copied": True}
        write_header(run.store, run.header)


def _stages_for(parent: RunRecord, number: int, config: Config) -> list[Manifest]:
    if not any(manifest.round == number for manifest in parent.manifests.values()):
        raise UserError(f"{parent.address} has not begun round {number}; it has {parent.rounds or 'none yet'}")
    if config.rounds < number:
        raise UserError(f"a fork from round {number} needs rounds of at least {number}")
    earlier = [manifest for manifest in parent.manifests.values() if manifest.round < number]
    fixed = {
        key: text for m in earlier for key, text in differences(m, config).items() if key.startswith(FIXED_IN_A_FORK)
    }
    if fixed:
        raise UserError(f"earlier rounds depend on {', '.join(fixed.values())}; fork from an earlier round, or from @0")
    own = reusable(parent, config, number, earlier)
    if number and not any(manifest.stage == "train" for manifest in own) and not parent.has_model(number - 1):
        raise UserError(
            f"round {number} would run again from the weights of round {number - 1}, which were removed under "
            "flow.keep_models; fork from a round that follows one which has them"
        )
    return earlier + own
