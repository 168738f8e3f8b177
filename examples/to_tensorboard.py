"""Sends each round's figures to TensorBoard: tracking.on_round=examples/to_tensorboard.py:log

It needs `pip install tensorboard`. Then `tensorboard --logdir tensorboard` shows the runs side by side.
"""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


def log(run: str, number: int, figures: dict[str, float]) -> None:
    with SummaryWriter(Path("tensorboard", Path(run).name)) as writer:
        for name, figure in figures.items():
            writer.add_scalar(name, figure, number)
