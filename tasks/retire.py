"""Retire: remove the weights and optimizer state of rounds that `flow.keep_models` does not keep."""

from infra.run import Run


def retire_old_models(run: Run, last: int) -> None:
    """Rounds after `last` are still to be evaluated, and all stay."""
    record, keep = run.record, run.config.flow.keep_models
    rounds = [number for number in record.rounds if number <= last]
    if keep is None or not rounds:
        return
    # To redo the last round takes the weights that it began from, and gives the lead back to the best before it.
    began = [record.require(last, "train").details.get("start", 0), record.best(up_to=last - 1) or 0]
    if search := record.get(last, "search"):
        began.append(search.details.get("sampled_by", 0))
    wanted = (0, record.best() or 0, *began, *rounds[-keep:], *record.rounds[len(rounds) :])
    kept = {record.weights(number).round for number in wanted}
    for number in rounds:
        trained = record.require(number, "train")
        if number not in kept and trained.files:
            if not record.get(number, "retired"):
                with run.writer.draft(number, "retired") as draft:
                    run.writer.commit(draft, {})
            for name in {file.partition("/")[0] for file in trained.files if "/" in file}:
                record.store.delete(f"{trained.folder}/{name}")
