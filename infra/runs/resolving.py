"""From a model's name, or a run's round, to a folder that Transformers loads."""

import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from infra import models
from infra.machine.devices import Machine
from infra.machine.placement import Placement
from infra.runs.record import RunRecord, find_run, open_round
from infra.runs.training_log import StoredLog
from infra.trainer.job import MODEL
from infra.trainer.learner import Learner
from infra.trainer.weights import Weights
from mcts_core.config.readers import with_values
from mcts_core.errors import UserError

ON_THIS_MACHINE_ALONE = {"trainer.hostfile": None, "trainer.ranks": None, "search.sampling": "online"}


def resolve_model(address: str, trust: bool = False) -> Path:
    """A local folder for a hub name, a folder, a run (its best round) or `RUN@ROUND`. `trust` is as for `model_of`."""
    if address.startswith("s3://") or find_run(address):
        return model_of(*open_round(address), trust)
    return models.find_model(address)


def model_of(record: RunRecord, number: int, trust: bool = False, part: str = MODEL) -> Path:
    """A local folder with any round's model, or with `part=ADAPTER` its adapter. Nothing is written to the run.

    A model that is not stored whole is made in this machine's cache: its adapter is merged, or its round is trained
    again from the examples. A user's own objective runs for that only with `trust`.
    """
    stored = record.saved_by(number)
    if stored and record.model_address(number, part):
        return record.model(number) if part == MODEL else record.fetch(stored, part)
    made = record.trained_by(number)
    cache = record.files.cache.folder(f"{record.address}/{made.folder}/whole")
    if not (cache / part).exists():
        config = with_values(record.config, ON_THIS_MACHINE_ALONE)
        rounds = StoredLog(record, config, teacher_for, trust)
        placement = Placement(config, Machine.here(), record.starting_model())
        work = Path(tempfile.mkdtemp(dir=cache))
        with closing(Weights(rounds, placement, Learner(), work, make_room=lambda: None)) as weights:
            folder = weights.model(made.round) if part == MODEL else weights.on_disk(made.round).find(part)
            assert folder
            with suppress(shutil.Error):  # another process was quicker
                shutil.move(folder.rename(work / part), cache)
    return cache / part


def teacher_for(student: Path, address: str) -> Path:
    """The folder of a model that can score the student's own ids."""
    folder = resolve_model(address)
    ours, theirs = (models.load_tokenizer(each).get_vocab() for each in (student, folder))
    if not ours.items() <= theirs.items():
        raise UserError(f"train.teacher {address} has another vocabulary; take a larger model of the same family")
    return folder
