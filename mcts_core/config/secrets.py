"""Keeping secrets out of settings, which are stored, logged, and shown in reports, MLflow and Prefect."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from mcts_core.config.loading import flatten
from mcts_core.errors import UserError

BLANK = "***"
_FREE_FORM = ("options", "arguments", "command", "mcp")
_SECRET_NAME = re.compile(
    r"(?:(?:api|access|secret|private|admin|auth|license|subscription)[-_]?keys?|secret|passw(?:or)?d|passphrase"
    r"|(?:api|access|auth|bearer|hf|hub|session|refresh)[-_]?token|credentials?|authorization)$",
    re.IGNORECASE,
)
# A `key` or a `token` is as often a column or a piece of text, so there the value must look the part.
_DOUBTFUL_NAME, _RANDOM = re.compile(r"(?:key|token)$", re.IGNORECASE), re.compile(r"(?=.*\d)[\w+/=.-]{16,}")
_SECRET_VALUE = re.compile(
    r"\b(?:sk-[\w-]{16}|hf_[A-Za-z0-9]{30}|gh[ops]_\w{30}|AKIA[0-9A-Z]{16})|^Bearer \S+$|://[^/\s:@]*:[^/\s@]+@"
    r"|[?&](?i:[\w-]*(?:key|token|secret|password|signature))=[^&\s]{8}"
)


def _is_secret(name: str, value: str, free_form: bool) -> bool:
    if _SECRET_VALUE.search(value):
        return True
    if not free_form or not value:
        return False
    known = (text for variable, text in os.environ.items() if re.search("(KEY|SECRET|TOKEN|PASSWORD)$", variable))
    looks_random = _DOUBTFUL_NAME.search(name) and _RANDOM.fullmatch(value)
    return bool(_SECRET_NAME.search(name) or looks_random or any(len(text) >= 8 and text in value for text in known))


def _flag(before: Any, word: Any, name: str) -> tuple[str, Any]:
    """A list's item as a name and a value: `--flag=value`, the word after a flag, or under the list's own name."""
    if isinstance(word, str) and re.match(r"[\w-]+=", word):
        return word.partition("=")[0], word.partition("=")[2]
    return (before if str(before).startswith("-") and "=" not in str(before) else name), word


def without_secrets(value: Any, name: str = "", free_form: bool = False) -> Any:
    """Settings, nested or dotted, with every secret blanked. Runs from before they were refused may hold some."""
    free_form = free_form or name.endswith(_FREE_FORM)
    if isinstance(value, Mapping):
        return {key: without_secrets(item, key, free_form) for key, item in value.items()}
    if isinstance(value, list):
        flags = [_flag(before, word, name) for before, word in pairwise([None, *value])]
        cleaned = [(without_secrets(given, str(flag), free_form), given) for flag, given in flags]
        return [word if safe == given else safe for word, (safe, given) in zip(value, cleaned, strict=True)]
    is_text = isinstance(value, str | int) and not isinstance(value, bool)
    return BLANK if is_text and _is_secret(name, str(value), free_form) else value


def refuse_secrets(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """`settings` are dotted. What a run has `stored` already is let through, so that it can go on."""
    before = flatten(stored)
    for key, value in settings.items():
        if value != before.get(key) and without_secrets(value, key) != value:
            raise UserError(
                f"{key} holds a secret, and settings are stored and published. Put it in an environment variable: a "
                "plug-in reads os.environ, and SGLang's key is SGLANG_API_KEY"
            )
