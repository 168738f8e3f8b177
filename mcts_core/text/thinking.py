"""The block in which a model thinks before it answers."""

import re

_BEFORE_CHANNEL, _ANALYSIS, _FINAL = (
    "<|start|>assistant",
    "<|channel|>analysis<|message|>",
    "<|channel|>final<|message|>",
)
# What opens the block and what closes it, in: most models, Magistral, Seed, gpt-oss and Gemma 4.
MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    (_ANALYSIS, _FINAL),
    ("<|channel>thought", "<channel|>"),
)
CLOSING = dict(MARKERS)
_MARKER = re.compile("|".join(re.escape(marker) for pair in MARKERS for marker in pair))


def answer_start(text: str) -> int | None:
    """Where the text after the thinking begins: 0 if there is no thinking, and None if it has not ended.

    A closing marker is enough, because a template may have opened the block.
    """
    last = max(_MARKER.finditer(text), key=re.Match.start, default=None)
    if last is None:
        return 0
    return None if last[0] in CLOSING else last.end()


def after_thinking(text: str) -> str | None:
    start = answer_start(text)
    if start == 0:
        return text
    return None if start is None else text[start:].lstrip("\r\n")


def thought_in(text: str) -> str:
    """What a response thinks before it answers, without the markers."""
    return _MARKER.sub("", text[: answer_start(text)]).strip()


def opened_by(prompt: str) -> str:
    """The marker that a prompt ends with, if it leaves the response to begin inside the block."""
    return next((opening for opening in CLOSING if prompt.rstrip().endswith(opening)), "")


def _in_channels(response: str, own: str) -> str:
    """gpt-oss must name a channel before it writes anything. `own` opens the response's thinking, if it has any."""
    if not own:
        return _FINAL + response
    thought, _, answer = response.lstrip().removeprefix(own).partition(CLOSING[own])
    return f"{_ANALYSIS}{thought.strip()}<|end|>{_BEFORE_CHANNEL}{_FINAL}{answer.lstrip()}"


def fit_to(prompt: str, response: str, close: bool = True) -> str:
    """A given response as the model would write it after this prompt, so that the two hold one block.

    With `close`, a response that has no marker is an answer, and not thinking.
    """
    opening, own = opened_by(prompt), next((o for o in CLOSING if response.lstrip().startswith(o)), "")
    if prompt.endswith(_BEFORE_CHANNEL) and not response.startswith("<|channel|>") and (close or own):
        return _in_channels(response, own)
    if opening and own:
        return response.lstrip().removeprefix(own).lstrip("\n").replace(CLOSING[own], CLOSING[opening])
    if opening and close and answer_start(response) == 0:
        return f"{CLOSING[opening]}\n\n{response}"
    if own and prompt.rstrip().endswith(tuple(CLOSING.values())):  # the template has turned thinking off
        return after_thinking(response) or ""
    return response
