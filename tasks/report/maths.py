"""Text with formulas, as data that the page turns into text nodes and MathML elements."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from mcts_core.grading.answers.extraction import MATHS

MAX_CHARS = 3000
_BOX = re.compile(r"\\boxed\{(?:[^{}]|\{[^{}]{0,200}\}){1,200}\}")
_NAMES = "math mrow mi mn mo mtext mspace msup msub msubsup mfrac msqrt mroot mover munder munderover mtable mtr mtd"
_ELEMENTS = frozenset([*_NAMES.split(), "menclose"])
_ATTRIBUTES = ("stretchy", "linethickness", "mathvariant")


def _plain(element: Element) -> list[Any]:
    """[tag, attributes, children], with nothing that could link, load or style."""
    attributes = {name: value for name, value in element.attrib.items() if name in _ATTRIBUTES}
    children: list[Any] = [_plain(child) for child in element] or [html.unescape(element.text or "")]
    return [element.tag if element.tag in _ELEMENTS else "mrow", attributes, children]


def rich_text(text: str) -> list[Any]:
    """Strings, and formulas as nested lists."""
    if len(text) > MAX_CHARS:
        text = f"{text[: MAX_CHARS // 2]} […] {text[-MAX_CHARS // 2 :]}"
    parts: list[Any] = []
    end = 0
    for match in re.finditer(f"{MATHS.pattern}|({_BOX.pattern})", text, MATHS.flags):
        try:
            formula = _plain(convert_to_element(next(group for group in match.groups() if group)))
        except Exception:  # models write all sorts of broken LaTeX, which is then shown as it was written
            continue
        parts += [text[end : match.start()], formula]
        end = match.end()
    return [*parts, text[end:]]
