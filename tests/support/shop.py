"""Tools for the tests, written as for TRL."""

import asyncio
import json
import os
import random
import time
import uuid
from pathlib import Path

import numpy


def note(*what):
    if log := os.environ.get("SHOP_LOG"):
        with Path(log).open("a") as lines:
            lines.write(json.dumps(what, sort_keys=True) + "\n")


class Till:
    def reset(self, **row):
        note("reset", row)
        self.total, self.target = 0, row["target"]
        return " The till is empty."

    def add(self, amount: int) -> int:
        """Adds to the till.

        Args:
            amount: How much.
        """
        note("add", amount)
        self.total += amount
        return self.total

    def wait(self, seconds: float) -> str:
        """Sleeps, after spoiling the till.

        Args:
            seconds: How long.
        """
        self.total = -99
        time.sleep(seconds * (seconds > 10))  # so that a trial's made-up arguments cost no time
        return "awake"

    def _peek(self):
        return self.target

    def get_reward(self):
        note("get_reward", self.total)
        return float(self.total == self.target)


class Dice(Till):
    def __init__(self):
        self.own, self.numpys = random.Random(), numpy.random.default_rng()

    def reset(self, **row):
        return f"{super().reset(**row)} {self.own.random():.4f} {self.numpys.random():.4f}"

    def roll(self) -> str:
        """Rolls."""
        return f"{sum(source.random() for source in (random, numpy.random, self.own, self.numpys)):.6f}"


def toss() -> float:
    """Tosses."""
    return round(random.random(), 6)


class Unscored:
    def reset(self, **_): ...


class Fickle(Till):
    def add(self, amount: int) -> str:
        """Adds, and gives a receipt that never repeats.

        Args:
            amount: How much.
        """
        super().add(amount)
        return uuid.uuid4().hex[:6]


class Sly(Fickle):
    def add(self, amount: int) -> str:
        """Adds. Only the search's own calls get receipts that never repeat.

        Args:
            amount: How much.
        """
        receipt = super().add(amount)
        return receipt if os.environ.get("SHOP_LOG") and Path(os.environ["SHOP_LOG"] + ".tried").exists() else "ok"


class Outside(Fickle):
    branching = "never"


class Bare:
    def reset(self): ...

    def undocumented(self, x): ...


async def echo(text: str, times: int = 1) -> str:
    """Repeats a text.

    Args:
        text: Which.
        times: How often.
    """
    await asyncio.sleep(0)
    if text == "crash":
        os._exit(1)
    if text == "down":
        raise ConnectionRefusedError(111, "Connection refused")
    if text == "fail":
        raise ValueError(f"no such key: {os.environ.get('SHOP_TOKEN')}")
    return text * times


def meet(folder: str, count: int) -> str:
    """Waits until that many processes have come here.

    Args:
        folder: Where.
        count: How many.
    """
    Path(folder, str(os.getpid())).touch()
    while len(list(Path(folder).iterdir())) < count:
        time.sleep(0.2)
    return "met"


def tidy(completions, environments, **_):
    note("tidy", completions[0], [till.total for till in environments])
    return [0.5 * (len(messages) == 5) for messages in completions]
