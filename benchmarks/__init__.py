"""Benchmarks. Each prints a table, and as its last line one JSON object of its figures."""

from infra.machine.home import set_default_environment

set_default_environment()  # before torch is imported, and for every side of every comparison alike
