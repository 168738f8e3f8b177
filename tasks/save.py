"""Save: store a round's weights and optimizer state, and remove the saves that are no longer wanted."""

import re
from dataclasses import asdict

from infra.run import Run
from infra.runs.manifest import REMOVED, SAVE, Details, manifest_key, stage_name
from infra.runs.record import RunRecord

_MARK = re.compile(rf"rounds/(\d+)/{SAVE}/{REMOVED}")


def save(run: Run, number: int) -> None:
    """Store the weights that the model had after the round `number`, unless they are stored."""
    if run.record.has_weights(number):
        return
    trained = run.record.trained_by(number)
    with run.writer.draft(trained.round, SAVE, [trained]) as draft:
        saved = run.weights.copy_to(trained.round, draft.output)
        details = Details(layout=dict(saved.layout or {}), probe=asdict(saved.probe) if saved.probe else None)
        run.writer.commit(draft, {}, details)


def unsaved_seconds(record: RunRecord, number: int) -> float:
    """How long it would take to train a round's weights again, if they were lost now."""
    seconds = 0.0
    while not record.has_weights(number):
        trained = record.trained_by(number)
        seconds += trained.seconds
        number = trained.details["start"]
    return seconds


def remove_old_saves(run: Run, last: int) -> None:
    """Remove the saves that `flow.keep_models` does not keep. Those after the round `last` all stay."""
    record, keep = run.record, run.config.flow.keep_models
    if keep is None:
        return
    saves = [number for number in record.stored_rounds if 0 < number <= last]
    # With the weights that it began from, the last round can be forked or redone at once.
    # MLflow hears of a new champion a little later, and serves the former one until then.
    needed = (
        record.best() or 0,
        record.champion() or 0,
        record.published() or 0,
        record.require(last, "train").details.get("start", 0),
    )
    kept = {*saves[-keep:], *(record.trained_by(number).round for number in needed)}
    for number in set(saves) - kept:
        if record.get(number, SAVE):
            record.store.write(f"rounds/{stage_name(number, SAVE)}/{REMOVED}", b"")
            record.store.remove(manifest_key(stage_name(number, SAVE)))
        else:  # format 1 has the weights in the train stage, which must stay
            with run.writer.draft(number, "retired") as draft:
                run.writer.commit(draft, {})
        record.refresh(number)
        _delete_files(record, number)


def finish_removals(record: RunRecord) -> None:
    """Delete the files of the saves whose removal was cut off."""
    marked = filter(None, map(_MARK.fullmatch, record.store.keys("rounds")))
    retired = [manifest.round for manifest in record.manifests.values() if manifest.stage == "retired"]
    for number in {*(int(found[1]) for found in marked), *retired}:
        _delete_files(record, number)


def _delete_files(record: RunRecord, number: int) -> None:
    """Delete the weights of a round that no longer counts them as stored. Its mark goes last."""
    trained, folder = record.require(number, "train"), f"rounds/{stage_name(number, SAVE)}"
    if record.get(number, "retired"):
        for part in {name.partition("/")[0] for name in trained.files if "/" in name}:
            record.store.delete(f"{trained.folder}/{part}")
    pinned = record.pinned()
    is_wanted = pinned is not None and record.trained_by(pinned).round == number  # `champion` may be saving it anew
    if not (record.get(number, SAVE) or is_wanted):
        for attempt in {key.split("/")[3] for key in record.store.keys(folder)} - {REMOVED}:
            record.store.delete(f"{folder}/{attempt}")
    record.store.remove(f"{folder}/{REMOVED}")
