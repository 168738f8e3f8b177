"""Writing to a disk that may fill up, and beside files that are not ours to replace."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mcts_core.errors import FinalError, UserError


@contextmanager
def explaining_disk_errors(target: object) -> Iterator[None]:
    """`target` is what is being written, for an error that names no file."""
    try:
        yield
    except OSError as error:
        place = error.filename2 or error.filename or target  # a copy names its source first
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise FinalError(
                f"the disk that holds {place} is full. Free some space, and run the same command again"
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise UserError(f"cannot write {place}: {error.strerror}") from None
        raise


@contextmanager
def new_file(target: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden file that becomes the target once it is whole. A pipe or a device is written through."""
    if target.is_dir():
        raise UserError(f"{target} is a folder; name a file")
    if target.is_file() and target.stat().st_size and not overwrite:
        raise UserError(f"{target} exists; name a new file, or add --overwrite")
    through = target.exists() and (not target.is_file() or target.is_relative_to("/dev"))
    beside = None if through else target.resolve().parent
    if beside and not beside.is_dir():
        raise UserError(f"there is no folder {beside}")
    with explaining_disk_errors(target), tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as scratch:
        yield Path(scratch, "file")
        if through:
            with Path(scratch, "file").open("rb") as whole, target.open("wb") as sink:
                shutil.copyfileobj(whole, sink)
        else:
            Path(scratch, "file").replace(target.resolve())


def require_no_files(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty; name a new folder")


def copy_folders(sources: Sequence[Path], target: Path) -> None:
    """Copy the files of these folders into one, all or none. Of two with one name, the later is kept.

    The target may be an empty folder, such as the working one or a mount point.
    """
    require_no_files(target)
    with explaining_disk_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".export-", dir=target if target.exists() else target.parent
        ) as scratch:
            copy = Path(scratch, "copy")
            for source, file in ((each, file) for each in sources for file in each.rglob("*") if file.is_file()):
                (copy / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy / file.relative_to(source))
            if target.exists():
                for entry in list(copy.iterdir()):
                    entry.rename(target / entry.name)
            else:
                copy.rename(target)


def link_or_copy(file: str | Path, to: str | Path) -> None:
    """Give a file a second name, or where that cannot be done, a copy."""
    Path(to).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, to)
    except OSError:  # another disk, or one without links
        shutil.copyfile(file, to)
