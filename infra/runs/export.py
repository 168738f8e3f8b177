"""Taking pairs and models out of a run, in forms that other tools read."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from infra import models
from infra.runs.manifest import EXAMPLES
from infra.runs.plugins import KeptPlugins
from infra.runs.record import RunRecord
from mcts_core.config import Config
from mcts_core.errors import UserError
from mcts_core.learning.examples import Bundle
from mcts_core.learning.traces import pairs_from_trees
from mcts_core.prompts import Prompter


def text_pairs(bundles: Iterable[Bundle], prompter: Prompter, number: int) -> Iterator[dict[str, Any]]:
    """TRL's plain form. Its tokenizer adds BOS and EOS, so they are left out here."""
    adds_bos = bool(prompter.begin(""))
    for bundle in bundles:
        for pair in bundle.pairs:
            context = (bundle.prompt + pair.prefix)[adds_bos:]
            prompt = prompter.decode(context, special=True)
            row: dict[str, Any] = {"prompt": prompt}
            for side, tokens in (("chosen", pair.chosen), ("rejected", pair.rejected)):
                finished = prompter.is_finished(tokens)
                # Decoded in context, because some tokenizers drop the space that a text begins with.
                row[side] = prompter.decode(context + tokens[: len(tokens) - finished], special=True)[len(prompt) :]
                row[f"{side}_finished"] = finished
            yield row | {"label_smoothing": pair.smoothing, "round": number, "problem": bundle.problem}


def export_pairs(record: RunRecord, config: Config, number: int | None = None) -> Iterator[dict[str, Any]]:
    """Read off the stored trees with `config.pairs`, so that another filter needs no other search."""
    prompter = models.load_prompter(record.starting_model(), config.prompt)
    KeptPlugins(record).restore()
    rounds = sorted(
        {m.round for m in record.manifests.values() if m.stage in ("search", "pairs") and number in (None, m.round)}
    )
    if not rounds:
        raise UserError(
            f"{record.address} has no trees or pairs" + (" yet" if number is None else f" in round {number}")
        )
    for each in rounds:
        if record.get(each, "search"):
            yield from text_pairs(pairs_from_trees(record.trees(each), config, each, Counter()), prompter, each)
        else:
            yield from text_pairs(record.read(Bundle, record.require(each, "pairs"), EXAMPLES), prompter, each)


def write_rows(rows: Iterable[dict[str, Any]], target: Path) -> int:
    """As JSON Lines. A failure leaves an earlier file as it was. A link or a pipe is written through."""
    if target.is_dir():
        raise UserError(f"{target} is a folder; name a file for the pairs")
    count, through = 0, target.is_symlink() or (target.exists() and not target.is_file())
    with tempfile.TemporaryDirectory(prefix=".export-", dir=None if through else target.parent) as scratch:
        with (partial := Path(scratch, "rows")).open("w", encoding="utf-8") as lines:
            for row in rows:
                print(json.dumps(row, ensure_ascii=False), file=lines)
                count += 1
        if through:
            with partial.open("rb") as whole, target.open("wb") as sink:
                shutil.copyfileobj(whole, sink)
        else:
            partial.replace(target)
    return count


def export_model(record: RunRecord, number: int, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty; export a model to a new folder")
    shutil.copytree(record.model(number), folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
