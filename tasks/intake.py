"""Intake: before a round, bring the training set up to date with its sources. The held-out sets never change."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from infra.data import sources
from infra.data.files import JSON_LINES, DataFile, checksum_of_start, files_at
from infra.machine.allocator import collector_paused
from infra.run import Run
from infra.runs.manifest import Details, manifest_key, stage_name
from infra.runs.training_set import INTAKE, PROBLEMS, QUEUE, Queue, TrainingSet, as_ranges, numbers_in, write_keys
from infra.runs.writing.writer import Draft
from mcts_core import records
from mcts_core.config import Source
from mcts_core.errors import StoreError, UserError
from mcts_core.problems.splits import TRAIN, Loaded, sift_training
from mcts_core.problems.types import Problem
from tasks import prepare

log = logging.getLogger("mcts_dpo")


@dataclass(frozen=True)
class _Listing:
    """A training source as it is now."""

    source: Source
    place: str | None
    """Where its files are. None if it is code, or a set on the hub."""
    files: list[DataFile] | None
    """None if they cannot be seen from here. The run then goes on with the problems that it has."""


@dataclass
class _Change:
    """How the training set differs from that of the round before."""

    added: list[Problem]
    kept: set[int]
    """The numbers of the stored problems that are to be in the set."""
    conflicts: list[str]
    """The keys of the questions that have two answers, and so are left out."""
    left_out: Counter[str]
    """How many rows did not pass the checks, by reason."""
    unread: list[str]
    """The files that have never been readable."""


def is_due(run: Run, number: int) -> bool:
    """Whether a round that has not begun would find its sources changed."""
    record, config = run.record, run.config
    if number == 0 or config.data.frozen or not config.data.train or not record.get(0, "prepare"):
        return False
    has_begun = any(record.get(number, stage) for stage in ("search", "pairs", "train"))
    if has_begun or any(record.store.keys(f"partial/{stage_name(number, 'search')}")):
        return False
    return has_news(run, number)


def has_news(run: Run, number: int) -> bool:
    """Whether the sources differ from what the training set of the round `number` was made from."""
    latest = TrainingSet(run.record, number).latest
    if _sources_of(latest.settings) != sources.expand(run.config.data.train):
        return True
    for listing in _list_sources(run, latest.details):
        if listing.place and listing.files is None and run.config.flow.pools.prepare:
            return True  # only that pool's workers can tell
        if listing.files is not None and _checksums(listing.files) != _known_files(listing.source, latest.details):
            return True
    return False


def take_in(run: Run, number: int) -> None:
    """Commit the changes to the training set, if there are any. Until its round begins, an intake can be replaced."""
    if not is_due(run, number):
        return
    record, before = run.record, TrainingSet(run.record, number - 1)
    latest = TrainingSet(record, number).latest
    listings = _list_sources(run, latest.details)
    is_same_config = _sources_of(latest.settings) == sources.expand(run.config.data.train)
    inputs = [before.latest, *filter(None, [record.get(number - 1, "search")])]
    with run.writer.draft(number, INTAKE, inputs) as draft, collector_paused():
        try:
            change = _Reader(run, draft.scratch, before, listings).change()
        except UserError as error:
            if not is_same_config:
                raise
            log.warning("The training set stays as it is, until its sources can be read: %s", error)
            return
        record.store.remove(manifest_key(stage_name(number, INTAKE)))
        _commit(run, draft, before, change, listings)


def _sources_of(settings: dict[str, object]) -> list[Source]:
    stored = settings.get("data.train")
    return sources.expand(list(map(Source.model_validate, stored))) if isinstance(stored, list) else []


def _checksums(files: Sequence[DataFile]) -> dict[str, str]:
    return {file.name: file.checksum for file in files}


def _known_files(source: Source, details: Details) -> dict[str, str]:
    """The checksums that a stage has recorded for the files of one source."""
    within = source.source.rstrip("/") + "/"
    recorded = details.get("sources", {})
    return {name: checksum for name, checksum in recorded.items() if name == source.source or name.startswith(within)}


def _list_sources(run: Run, details: Details) -> list[_Listing]:
    """Look at each source. A relative path means the file that it meant when the run first read it."""
    listings = []
    for source in sources.expand(run.config.data.train):
        first_place = details.get("places", {}).get(source.source)
        is_known = bool(first_place or _known_files(source, details))
        place = first_place if first_place and Path(first_place).exists() else sources.place_of(source, is_known)
        try:
            files = None
            if place:
                files = files_at(source.source, place)
                if _checksums(files) != _known_files(source, details):
                    files = files_at(source.source, place, whole_lines=True)
        except (OSError, StoreError, UserError):
            files = None
        listings.append(_Listing(source, place, files or None))  # an empty folder may be a disk that is not mounted
    return listings


class _Reader:
    """Reads the sources, and works out how the training set changes."""

    def __init__(self, run: Run, scratch: Path, before: TrainingSet, listings: list[_Listing]) -> None:
        self.run, self.scratch, self.before, self.listings = run, scratch, before, listings
        self.details = before.latest.details
        self.unread: list[str] = []
        self.earlier_sources = _sources_of(before.latest.settings)

    def change(self) -> _Change:
        return self._additions() or self._whole_change()

    def _additions(self) -> _Change | None:
        """The change, from the new rows alone. None if it takes the old ones too to tell."""
        present = [listing.source for listing in self.listings]
        if "conflicts" not in self.details or any(source not in present for source in self.earlier_sources):
            return None
        try:
            loaded = [self._new_rows(listing) for listing in self.listings]
        except (_NotOnlyAdded, UserError):  # reading everything names the row that is at fault
            return None
        if any(problem.kind == "open" for entry in loaded for problem in entry.problems):
            return None  # whether a row may lack an answer depends on the others
        added, conflicts, left_out = self._sift(loaded)
        new_keys = {problem.key for problem in added} | set(conflicts)
        if not (new_keys.isdisjoint(self.before.keys()) and new_keys.isdisjoint(self.details["conflicts"])):
            return None
        kept = set(numbers_in(self.before.queue.order))
        return _Change(added, kept, [*self.details["conflicts"], *conflicts], left_out, self.details.get("unread", []))

    def _new_rows(self, listing: _Listing) -> Loaded:
        """The rows that a source has gained. Raises `_NotOnlyAdded` if anything else about it may have changed."""
        source, loaded = listing.source, Loaded(listing.source, sources.source_name(listing.source), [])
        is_new, known = source not in self.earlier_sources, _known_files(source, self.details)
        if not is_new and (listing.files is None or _checksums(listing.files) == known):
            return loaded
        config = self.run.config.for_source(source)
        # Under these, a row's fate depends on the other rows.
        if source.count or source.proportion or config.environment.reads_rows or config.data.task_columns is not None:
            raise _NotOnlyAdded
        if is_new or listing.files is None:
            return self._all_rows(listing)
        if known.keys() - _checksums(listing.files).keys():
            raise _NotOnlyAdded
        for file in listing.files:
            if known.get(file.name) != file.checksum:
                start = self._start_of_new_rows(file, known[file.name]) if file.name in known else 0
                loaded.problems += self._read(source, file, start, loaded.removed)
        return loaded

    def _start_of_new_rows(self, file: DataFile, old_checksum: str) -> int:
        """Where the lines begin that were appended to a file. Raises `_NotOnlyAdded` unless that is all its change."""
        path, size = Path(file.place), self.details.get("sizes", {}).get(file.name)
        if file.name in self.details.get("unread", ()):
            raise _NotOnlyAdded
        if not (size and size < file.size and path.suffix.lower() in JSON_LINES and path.is_file()):
            raise _NotOnlyAdded
        with path.open("rb") as stream:
            stream.seek(size - 1)
            is_between_rows = stream.read(2) in (b"\n{", b"}\n")
        if not (is_between_rows and checksum_of_start(path, size) == old_checksum):
            raise _NotOnlyAdded
        return size

    def _whole_change(self) -> _Change:
        """The change, from all rows of all sources."""
        gone = [each for each in self.listings if each.place and each.files is None]
        gone = [listing for listing in gone if listing.source in self.earlier_sources]
        unseen_origins = {sources.source_name(listing.source) for listing in gone}
        wanted, conflicts, left_out = self._sift([self._all_rows(each) for each in self.listings if each not in gone])
        missing = {problem.key: problem for problem in wanted}
        present, kept = set(numbers_in(self.before.queue.order)), set()
        for number, stored in enumerate(self.before.ever()):
            now = missing.get(stored.key)
            if now and replace(now, id="") == replace(stored, id=""):
                kept.add(number)
                del missing[stored.key]
            elif not now and number in present and stored.origin in unseen_origins:
                kept.add(number)
        return _Change(list(missing.values()), kept, conflicts, left_out, self.unread)

    def _all_rows(self, listing: _Listing) -> Loaded:
        source = listing.source
        if listing.files is None:
            return prepare.load(self.run.config, [source], "train")[0]
        loaded, known = Loaded(source, sources.source_name(source), []), _known_files(source, self.details)
        for file in listing.files:
            try:
                loaded.problems += self._read(source, file, 0, loaded.removed)
            except UserError as error:
                if not known or (file.name in known and file.name not in self.details.get("unread", ())):
                    raise
                self.unread.append(file.name)
                log.warning("A new file is left out until it changes: %s", error)
        return loaded

    def _read(self, source: Source, file: DataFile, start: int, skipped: Counter[str]) -> list[Problem]:
        """The problems in a file's bytes from `start` up to its listed size. Its writer may have gone on since."""
        place = file.place
        if not place.startswith("s3://"):
            place = str(self.scratch / "rows")
            with Path(file.place).open("rb") as whole:
                whole.seek(start)
                Path(place).write_bytes(whole.read(file.size - start))
        part = source.model_copy(update={"source": place, "name": sources.source_name(source)})
        config = self.run.config.for_source(source)
        shown = f"the new rows of {file.name}" if start else file.name
        try:
            return list(sources.problems(part, "train", config.data.seed, skipped, config.row_reader, shown))
        except UserError as error:
            raise UserError(str(error).replace(place, file.name)) from None

    def _sift(self, loaded: list[Loaded]) -> tuple[list[Problem], list[str], Counter[str]]:
        """Put rows through the checks of the first ones. Returns the problems, the conflicts and what was left out."""
        run, config = self.run, self.run.config
        prepare.tell_tasks_apart(config, loaded, held_out=[])
        # Of a test or guard source, the rows that were not drawn for its set are kept out of training too.
        drawn_from = [each for each in [*config.data.test, *config.data.guard] if each.count or each.proportion]
        undrawn = [problem for entry in prepare.load(config, drawn_from, "test") for problem in entry.problems]
        fits = prepare.fitting(run, (problem for entry in loaded for problem in entry.problems))
        problems, conflicts = sift_training(loaded, [*run.record.held_out(), *undrawn], config.data, fits)
        prepare.check_problems(run, {TRAIN: problems})
        return problems, conflicts, sum((entry.removed for entry in loaded), Counter())


class _NotOnlyAdded(Exception):
    """A source has changed in some other way than by new rows."""


def _commit(run: Run, draft: Draft, before: TrainingSet, change: _Change, listings: list[_Listing]) -> None:
    """Store the new problems, and the order in which rounds will draw from the set."""
    unseen, seen, unsolved = run.plan(draft.round).progress_before_intake()
    present, ever_seen = {*unseen, *seen}, {*seen, *numbers_in(before.queue.seen_and_removed)}
    returning = sorted(change.kept - present)
    first = [*range(before.next_number, before.next_number + len(change.added))]
    first += [number for number in (*returning, *unseen) if number in change.kept and number not in ever_seen]
    order = first + [number for number in (*seen, *returning) if number in change.kept and number in ever_seen]
    if not order:
        raise UserError(f"no training problem is left in the sources of {run.record.address}: {dict(change.left_out)}")
    places = {number: place for place, number in enumerate(order)} if unsolved else {}
    waiting = [places[number] for number in unsolved if number in places]
    queue = Queue(as_ranges(order), len(first), waiting, as_ranges(sorted(ever_seen - change.kept)))

    records.write_lines(draft.output / PROBLEMS, change.added)
    write_keys(draft.output, change.added)
    (draft.output / QUEUE).write_bytes(records.dump(queue))
    added, removed = len(change.added) + len(returning), len(present - change.kept)
    summary = {"sets": {TRAIN: len(order)}, "added": added, "removed": removed, "unseen": len(first)}
    summary |= {"stored": len(change.added), "left_out": dict(+change.left_out)}
    details = _details(before.latest.details, listings) | Details(conflicts=change.conflicts, unread=change.unread)
    run.writer.commit(draft, summary, details)
    log.info(
        "Round %d: %d problems join the training set and %d leave it. Of its %d, %d are unseen",
        *(draft.round, added, removed, len(order), len(first)),
    )


def _details(earlier: Details, listings: list[_Listing]) -> Details:
    """What the next intake compares the sources with. One that cannot be seen keeps its earlier entries."""
    details = Details(sources={}, sizes={}, places={})
    for listing in listings:
        if listing.files is None:
            details["sources"] |= _known_files(listing.source, earlier)
        else:
            details["sources"] |= _checksums(listing.files)
            details["sizes"] |= {file.name: file.size for file in listing.files}
        if listing.place:
            first_place = earlier.get("places", {}).get(listing.source.source, listing.place)
            details["places"][listing.source.source] = first_place if listing.files is None else listing.place
    return details
