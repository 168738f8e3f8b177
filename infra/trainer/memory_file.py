"""Weights in a file that lies in memory alone, so that an engine reads them as it reads any model's folder."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int64": "I64", "int32": "I32", "bool": "BOOL"}


def address_of(descriptor: int) -> Path:
    """Where the same user's other processes can open one of this process's files."""
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")


@contextmanager
def folder_in_memory(folder: Path, name: str) -> Iterator[Path]:
    """Give a new folder whose file `name` lies in memory, until the block ends.

    Unlike a file in /dev/shm, it needs no room there, and no crash can leave it behind.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    descriptor = os.memfd_create(name)
    try:
        (folder / name).symlink_to(address_of(descriptor))
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def write_tensors(file: Path, tensors: Mapping[str, Any]) -> None:
    """Write tensors into an existing file, in the safetensors format.

    That format's own library would put a file on disk in this one's place, or make two more copies.
    """
    import torch

    widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in widest_first:
        dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64 + 56)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in widest_first:
            stream.write(tensor.detach().flatten().view(torch.uint8).numpy())
