"""Tools, environments and rewards that know only TRL. Each reward writes its arguments to $REWARD_LOG."""

import os
import pickle
from pathlib import Path


def rows(table: str, limit: int | None = None) -> list:
    """Reads a table.

    Args:
        table: Its name.
        limit: The most rows.
    """
    if table not in ("a", "b"):
        raise KeyError(table) if table else ValueError()
    return [(1, "x"), (2, None)][:limit] if table == "a" else []


async def look(key: str) -> dict:
    """Looks a key up.

    Args:
        key: Which one.
    """
    return {"key": key, "found": None}


class Counter:
    def reset(self, **row):
        self.row, self.total = row, row["start"]
        return row["opening"]

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    @property
    def is_even(self):
        return self.total % 2 == 0


class Scored(Counter):
    def get_reward(self):
        return None if self.total == 3 else self.total / 4


BY_NAME = {"counter": Counter, "scored": Scored}


def everything(**given):
    kept = {name: value[0] for name, value in given.items() if isinstance(value, list)}
    if "environments" in kept:
        kept["environments"] = type(kept["environments"]).__name__, vars(kept["environments"])
    Path(os.environ["REWARD_LOG"]).write_bytes(pickle.dumps((kept, sorted(given))))
    return [len(ids) / 8 for ids in given["completion_ids"]]


async def when_even(start, completions, **_):
    return [None if number % 2 else len(each) for number, each in zip(start, completions, strict=True)]


def state(environments, **_):
    return [environment.total + environment.is_even for environment in environments]
