"""Finding a source's rows: from a function, on the hub, in S3 or in a file."""

import difflib
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from infra.data.files import files_at, places_in
from mcts_core.config import Source, validate
from mcts_core.config.data import RowReader
from mcts_core.errors import UserError
from mcts_core.learning.given import GIVEN_COLUMNS
from mcts_core.plugins import loading
from mcts_core.plugins.finding import is_address
from mcts_core.problems import gym
from mcts_core.problems.catalogue import CATALOGUE, MIXTURES, Entry, Use
from mcts_core.problems.files import Row, column_key, read_rows
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.files.tables import columnar_row
from mcts_core.problems.generators import GENERATORS, SourceRequest, generator_source
from mcts_core.problems.parsing import to_problem
from mcts_core.problems.schemas import KNOWN_COLUMNS
from mcts_core.problems.types import Problem, SkippedRow

log = logging.getLogger("mcts_dpo")
HUB_PREFIX = "hf:"


def expand(sources: Sequence[Source]) -> list[Source]:
    """Replace each mixture by its members, which inherit its settings."""
    return [s.model_copy(update={"source": name}) for s in sources for name in MIXTURES.get(s.source, [s.source])]


def source_name(source: Source) -> str:
    if is_address(source.source) or source.source.startswith(gym.PREFIX):
        return source_name(source.model_copy(update={"source": source.source.rpartition(":")[2]}))
    stem = re.sub(r"(\.[A-Za-z]\w{0,6}){1,2}$", "", source.source.rstrip("/").rpartition("/")[2])
    return re.sub(r"[^\w.-]+", "-", source.name or stem, flags=re.ASCII).strip("-.") or "data"


def local_file(source: Source) -> Path | None:
    """The file that a source names, or None if it is not a local one. Raises `UserError` if it is nothing at all."""
    address = source.source
    if address in (*GENERATORS, *CATALOGUE, *MIXTURES) or address.startswith((HUB_PREFIX, gym.PREFIX, "s3://")):
        return None
    if is_address(address):
        return None
    path = Path(address).expanduser()
    if path.exists():
        return path
    if re.fullmatch(r"\w[\w.-]*/[\w-]+", address) and not path.parent.is_dir():
        return None  # OWNER/SET
    nearest = difflib.get_close_matches(address.lower(), [*GENERATORS, *CATALOGUE, *MIXTURES], n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else f" (looked for {path.absolute()})"
    raise UserError(f"there is no file or data set `{address}`{hint}")


def place_of(source: Source, was_a_file: bool = False) -> str | None:
    """The absolute path or the S3 address of a source's files, or None if it is code or a set on the hub.

    Raises `UserError` if it is nothing at all, unless it `was_a_file`, which may since have been moved.
    """
    if source.source.startswith("s3://"):
        return source.source
    path = Path(source.source).expanduser() if was_a_file else local_file(source)
    return str(path.absolute()) if path else None


def function_of(source: Source) -> Callable[[SourceRequest], Iterable[Any]] | None:
    """What makes a source's rows or problems, if it is code: a generator, a gym's task or a user's function."""
    if source.source in GENERATORS:
        function = generator_source(source.source)
    elif source.source.startswith(gym.PREFIX):
        return lambda request: gym.problems(source.source.removeprefix(gym.PREFIX), request, **source.options)
    elif is_address(source.source):
        function = loading.load(source.source, "the data source")
    elif source.options:
        raise UserError(f"{source.source} takes no options; they are for a source that is a function")
    else:
        return None
    return loading.with_options(function, source.options, f"{source.source} options", "request")


def _items(source: Source, use: Use, seed: int, reader: RowReader) -> Iterator[Row | Problem]:
    if not (function := function_of(source)):
        yield from _stored_rows(source, use, any_header=reader == "agent")
        return
    made = islice(function(SourceRequest(source.split or use, seed, source.count)) or (), source.count)
    for number, item in enumerate(made, 1):
        yield item if isinstance(item, Problem) else make_row(f"{source.source}, row {number}", item)


def rows(source: Source, use: Use = "train", seed: int = 0, reader: RowReader = None) -> Iterator[Row]:
    for item in _items(source, use, seed, reader):
        yield item if isinstance(item, Row) else make_row(source.source, asdict(item))


def _stored_rows(source: Source, use: Use, any_header: bool) -> Iterator[Row]:
    known = KNOWN_COLUMNS | GIVEN_COLUMNS | {column_key(name) for name in source.columns.values()}

    def read(path: Path, name: str) -> Iterator[Row]:
        return read_rows(path, known, name=name, encoding=source.encoding, sheet=source.subset, any_header=any_header)

    place = place_of(source)
    if not place:
        yield from _hub_rows(source, use)
        return
    try:
        for file in places_in(place):
            name = source.source if file == place else file
            if not file.startswith("s3://"):
                yield from read(Path(file), name)
                continue
            from infra.store import open_store

            folder, _, key = file.rpartition("/")
            with tempfile.TemporaryDirectory() as scratch:
                open_store(folder).download(key, Path(scratch, "rows"))
                yield from read(Path(scratch, "rows"), name)
    except FileNotFoundError:
        raise UserError(f"there is no object {source.source}") from None


def _hub_rows(source: Source, use: Use) -> Iterator[Row]:
    import datasets

    entry = CATALOGUE.get(source.source) or Entry(source.source.removeprefix(HUB_PREFIX))
    split = source.split or getattr(entry, use)
    if split is None:
        raise UserError(f"{source.source} has no labelled {use} split; name another as the source's `split`")
    for subset in [source.subset] if source.subset else entry.subsets:
        try:
            table = datasets.load_dataset(entry.repository, subset, split=split)
        except (OSError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"cannot load {entry.repository} from the Hugging Face hub: {cause}") from None
        labels = {name: kind.names for name, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)}
        for number, values in enumerate(table, 1):
            yield columnar_row(f"{entry.repository} ({split}), row {number}", values, labels)


def read_problems(source: str | Path, *, keep_rows: bool = False, **settings: Any) -> list[Problem]:
    """The problems of a file, a data set or a generator. `settings` are those of a data source, such as `count`.

    With `keep_rows`, they are read as for your own reward or environment: each has its row as `columns`, and its
    prompt as it was written.
    """
    given = validate(Source, settings | {"source": str(source)})
    members = (problems(member, reader="grader" if keep_rows else None) for member in expand([given]))
    return [problem for member in members for problem in islice(member, given.count)]


def problems(
    source: Source,
    use: Use = "train",
    seed: int = 0,
    skipped: Counter[str] | None = None,
    reader: RowReader = None,
    copy_of: str | None = None,
) -> Iterator[Problem]:
    """Every problem of a source, in its own order. Rows that cannot be problems are logged and counted.

    If the source is a copy, `copy_of` is the name by which the log calls it.
    """
    name, count, shown = source_name(source), 0, 0
    skipped = Counter() if skipped is None else skipped
    first: dict[str, str] = {}
    kinds: set[str] = set()
    for row in _items(source, use, seed, reader):
        if isinstance(row, Problem):
            given = row.uninstructed() if reader else row
            yield replace(given, id=row.id or row.key, origin=name, kind=source.kind or row.kind)
            count += 1
            continue
        try:
            problem = to_problem(row, source, seed, name, reader)
            kinds.add(problem.kind)
            shown += bool(problem.tests) and all(test in problem.question for test in problem.tests)
            if "open" in kinds and len(kinds) > 1 and "kind" not in row.values:
                raise row.error("some rows have an answer and some do not; add the missing ones, or set kind=open")
            yield problem
            count += 1
        except SkippedRow as reason:
            skipped[str(reason)] += 1
            first.setdefault(str(reason), row.place.replace(source.source, copy_of or source.source))
    for cause, place in first.items():
        log.warning("Left out %d rows in which %s; the first is %s", skipped[cause], cause, place)
    if shown:
        log.warning("%d problems of %s show every test in the question, so code that repeats them passes", shown, name)
    if not count:
        raise UserError(
            f"{source.source} holds no problems" + "".join(f"; in {n} rows {why}" for why, n in skipped.items())
        )


def checksums(sources: Sequence[Source]) -> dict[str, str]:
    """The checksums of the local files behind these sources, as far as they are still there."""
    places = {source.source: Path(source.source).expanduser() for source in sources}
    files = (file for name, place in places.items() if place.exists() for file in files_at(name, str(place)))
    return {file.name: file.checksum for file in files}


def edited(before: Mapping[str, str]) -> list[str]:
    """Those of the files with these checksums that are still there, and have changed."""
    now = checksums([Source(source=name) for name in before])
    return [name for name, checksum in now.items() if checksum != before[name]]
