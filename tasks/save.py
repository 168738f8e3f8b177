"""Save: store a round's weights and optimizer state, and remove the saves that are no longer wanted."""

from dataclasses import asdict

from infra.run import Run
from infra.runs.manifest import REMOVED, SAVE, Details, manifest_key, stage_name
from infra.runs.record import RunRecord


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
    record.refresh()
    _delete_removed_files(record, last)


def _delete_removed_files(record: RunRecord, last: int) -> None:
    """Delete the files of removed saves. A kill may have left those of an earlier removal."""
    folders, marks, pinned = set(), [], record.pinned()
    being_saved = None if pinned is None else record.trained_by(pinned).round  # perhaps, by `champion`
    for key in record.store.keys("rounds"):
        parts = key.split("/")  # rounds, the round, the stage, the attempt, and the path within it
        if len(parts) < 4 or not parts[1].isdecimal() or int(parts[1]) > last:
            continue
        number, stage = int(parts[1]), parts[2]
        if stage == SAVE and parts[3] == REMOVED:
            marks.append(key)
        elif stage == SAVE and number != being_saved and not record.get(number, SAVE):
            folders.add("/".join(parts[:4]))
        elif stage == "train" and len(parts) > 5 and record.get(number, "retired"):
            folders.add("/".join(parts[:5]))
    for folder in folders:
        record.store.delete(folder)
    for mark in marks:
        record.store.remove(mark)
