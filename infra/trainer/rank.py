"""A process of the trainer. `main` takes the path of its first job, and then does as its orders say."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from infra.machine import allocator, processor
from infra.processes.children import python_module
from infra.trainer import distributed, worker
from infra.trainer.job import END, MEASURE, ORDERS, SAVE, Job
from mcts_core import records
from mcts_core.errors import FinalError, UserError, is_out_of_memory, may_pass
from mcts_core.plugins import finding, loading


def _restart_if_cuda_is_lost() -> None:
    """Start a new interpreter if this forked one cannot use CUDA, as when its parent has started the driver."""
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except RuntimeError:
        os.execv(sys.executable, [*python_module(__name__), *sys.argv[1:]])


def _orders() -> Iterator[str]:
    """Yield the learner's orders. A rank that DeepSpeed's launcher has started has no pipe, and gets fixed ones."""
    if ORDERS in os.environ:
        with Path(os.environ[ORDERS]).open() as lines:
            yield from (line.removesuffix("\n") for line in lines)
    else:
        yield from (MEASURE, SAVE, END)


def _train(job: Job, held: worker.Held, orders: Iterator[str]) -> str | None:
    """Do a job and the orders that belong to it. If it was not saved, returns the order that has ended it."""
    try:
        with loading.blaming():
            trainer = worker.Trainer(job, held)
            trainer.learn()
            order = next(orders)
            if order == MEASURE:
                trainer.report()
                order = next(orders)
            if order != SAVE:
                return order
            trainer.save()
            return None
    except Exception as error:
        if is_out_of_memory(error):
            job.emit(out_of_memory=True)
        elif isinstance(error, FinalError):
            job.emit(error=str(error), mistake=isinstance(error, UserError))
        elif not may_pass(error):
            job.emit(error=f"the trainer failed:\n{traceback.format_exc()}")
        raise


def main() -> None:
    """Join the other ranks, and do one job after another until the order to end."""
    if __name__ != "__main__":
        _restart_if_cuda_is_lost()
    job = records.load(Job, Path(sys.argv[-1]).read_bytes())  # DeepSpeed's launcher puts its own arguments first
    if job.trainer.zero == 3:
        allocator.keep_no_freed_tensors()
    else:
        allocator.keep_freed_memory()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (2 if job.beside_engine else 1)
    torch.set_num_threads(processor.thread_count(job.model, processes))
    for address, files in job.plugins.items():
        finding.look_also_at(address, files)
    try:
        held, orders = worker.Held(distributed.join()), _orders()
    except UserError as error:
        job.emit(error=str(error), mistake=True)
        raise
    while True:
        order = _train(job, held, orders)
        gc.collect()
        allocator.return_freed_memory()
        order = order or next(orders)
        if order == END:
            break
        job = records.load(Job, Path(order).read_bytes())
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # tearing down the interpreter takes over a second, and all is on disk


if __name__ == "__main__":
    main()
