"""`export` and `champion`: taking a run's results out, and choosing the round to deploy."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from flows.cli.arguments import Overwrite, RoundAddress, Settings, Trust
from flows.scheduling.table import Stage, perform
from infra import models
from infra.run import Run
from infra.runs.manifest import SAVE
from infra.runs.model_card import base_name, write_card_and_licence
from infra.runs.record import PIN, RunRecord, find_run, open_round, split_round
from infra.runs.resolving import model_of
from infra.runs.views.export import export_pairs
from infra.store import disk
from infra.tracking.client import CHAMPION
from infra.trainer.job import ADAPTER
from mcts_core.errors import MctsDpoError, UserError


def export(
    address: RoundAddress,
    /,
    *,
    pairs: str | None = None,
    model: str | None = None,
    adapter: str | None = None,
    steps: bool = False,
    overwrite: Overwrite = False,
    trust: Trust = False,
    settings: Settings,
) -> None:
    """
    Args:
        pairs: Write prompt, chosen and rejected to this file as JSON Lines, as TRL reads them.
        model: Write the model to this folder, which from_pretrained loads.
        adapter: Write the LoRA adapter to this folder, which PEFT loads.
        steps: Write each side as the step that it is, for train.data. TRL would take a step for a whole answer.
    """
    if not (pairs or model or adapter):
        raise UserError("say what to export: --pairs FILE, --model DIR or --adapter DIR")
    found = find_run(address)
    if not found:
        raise UserError(f"there is no run in {address}")
    for folder in filter(None, (model, adapter)):
        disk.require_no_files(Path(folder))
    if adapter:
        _export_adapter(*open_round(address), Path(adapter), trust)
    if pairs:
        count = 0
        with disk.new_file(Path(pairs), overwrite) as file, file.open("w", encoding="utf-8") as lines:
            for row in export_pairs(*found, settings, steps, trust):
                print(json.dumps(row, ensure_ascii=False), file=lines)
                count += 1
        plain_file = Path(pairs).is_file() and not Path(pairs).is_symlink()
        print(f"Wrote {count} pairs to {pairs}", file=sys.stdout if plain_file else sys.stderr)
    if model:
        record, number = open_round(address)
        with tempfile.TemporaryDirectory() as papers:
            write_card_and_licence(record, number, Path(papers), is_adapter=False)
            disk.copy_folders([model_of(record, number, trust), Path(papers)], Path(model))
        print(f"Wrote the model of round {number} to {model}")


def _export_adapter(record: RunRecord, number: int, target: Path, trust: bool) -> None:
    """Write a round's adapter, which names a base model that others can find."""
    if not record.config.train.lora.rank:
        raise UserError(f"{record.address} trains the whole model, and so has no adapter; use --model")
    if not record.trained_by(number).round:
        raise UserError(f"round {number} has no adapter, since no round had trained one by then; use --model")
    # A warm start trains the whole model. The adapter then fits only that, which goes with it.
    is_on_given_model = "model" in record.trained_by(0).details
    base = (base_name(record) or str(record.model(0))) if is_on_given_model else str(target.absolute() / "base")
    adapter = model_of(record, number, trust, ADAPTER)
    with tempfile.TemporaryDirectory() as scratch:
        extras = Path(scratch)
        config = json.loads((adapter / "adapter_config.json").read_text())
        config |= {"base_model_name_or_path": base, "revision": record.trained_by(0).details.get("revision")}
        (extras / "adapter_config.json").write_text(json.dumps(config, indent=2))
        models.copy_tokenizer(record.model(0), extras)
        write_card_and_licence(record, number, extras, is_adapter=True)
        if not is_on_given_model:
            shutil.copytree(record.model(0), extras / "base", copy_function=lambda file, to: Path(to).symlink_to(file))
        disk.copy_folders([adapter, extras], target)
    print(f"Wrote the adapter of round {number} to {target}. It goes on top of {base}")


def champion(address: RoundAddress, /, *, previous: bool = False, auto: bool = False, trust: Trust = False) -> None:
    """
    Args:
        address: RUN@ROUND to pin that round, or a run to show its champion.
        previous: Pin the round that was the champion before the present one.
        auto: Unpin, so that the best round is the champion again.
    """
    place, number = split_round(address)
    record = RunRecord.existing(place)
    if (number is not None) + previous + auto > 1:
        raise UserError("give only one of RUN@ROUND, --previous and --auto")
    if previous:
        number = record.best(up_to=(record.champion() or 0) - 1)
        if number is None:
            raise UserError(f"{record.address} has had no champion before its present one")
    if auto:
        record.store.remove(PIN)
    elif number is not None:
        _pin(*open_round(f"{place}@{number}"), trust)
    record.refresh()
    how = "the best" if record.pinned() is None else f"pinned until `mcts-dpo champion {place} --auto`"
    print(f"The champion of {record.address} is round {record.champion()}: {how}")
    if (auto or number is not None) and record.config.tracking.enabled:
        from flows.publishing.mirror import publish_champion  # only now, since it imports Prefect

        name, version = publish_champion(record)
        print(f"In MLflow, models:/{name}@{CHAMPION} is version {version.version}: {version.tags['address']}")


def _pin(record: RunRecord, number: int, trust: bool) -> None:
    """Make a round the champion, and store its weights if they are not. The run may be going on meanwhile."""
    earlier = record.store.read(PIN) if record.pinned() is not None else None
    pin = {"round": number, "folder": record.require(number, "train").folder, "time": time.time()}
    record.store.write(PIN, json.dumps(pin).encode())  # first, so that the run does not remove those weights
    try:
        if not record.has_weights(number):
            with Run(record.address, record.config, trusted=trust) as run:
                perform(run, Stage(SAVE, number))
    except (MctsDpoError, KeyboardInterrupt):
        if earlier:
            record.store.write(PIN, earlier)
        else:
            record.store.remove(PIN)
        raise
