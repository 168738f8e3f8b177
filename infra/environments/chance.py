"""Seeding the random generators that a user's tools draw from, so that the same calls give the same results."""

import random
import sys
from typing import Any

from infra.environments.state import users_variables
from mcts_core.plugins import views
from mcts_core.seeds import derive_seed


def _generators(values: dict[str, Any]) -> dict[str, Any]:
    numpy = sys.modules.get("numpy")
    kinds = (random.Random, numpy.random.RandomState, numpy.random.Generator) if numpy else (random.Random,)
    return {name: value for name, value in values.items() if isinstance(value, kinds)}


class Chance:
    """The global generators, and those that the user's modules and classes have made on import.

    Every episode's process is forked with the same state of these, so without new seeds all would draw one task.
    """

    def __init__(self) -> None:
        self._of_modules = _generators(users_variables())

    def seed(self, seed: int, environment: object = None) -> None:
        """Seed them, and the generators that `environment` has as attributes."""
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        for name, generator in (self._of_modules | _generators(views.attributes_of(environment))).items():
            own = derive_seed(seed, name) % 2**32
            if hasattr(generator, "bit_generator"):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)
