"""Two rewards in TRL's form. `expected` is a column of the data."""

import json
import re


def _object(text):
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def only_json(completions, **_):
    """1 for a JSON object with nothing around it."""
    return [float(_object(completion[0]["content"]) is not None) for completion in completions]


def right_fields(completions, expected, **_):
    """The share of right fields in the first object. A field that was not asked for counts as wrong."""
    rewards = []
    for completion, truth in zip(completions, map(json.loads, expected), strict=True):
        braces = re.search(r"\{[^{}]*\}", completion[0]["content"])
        given = (braces and _object(braces[0])) or {}
        right = sum(str(given.get(key)).lower() == str(value).lower() for key, value in truth.items())
        rewards.append(right / len(truth.keys() | given.keys()))
    return rewards
