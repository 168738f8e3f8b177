"""How every benchmark ends: a table, and as its last line one JSON object."""

import json
from collections.abc import Mapping


def publish(figures: Mapping[str, object]) -> None:
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in figures.items()}
    width = max(map(len, rounded))
    for name, value in rounded.items():
        print(f"{name:<{width}}  {value}")
    print(json.dumps(rounded))
