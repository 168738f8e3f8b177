"""Report: one self-contained HTML file about a run."""

import html
import json
from pathlib import Path
from typing import Any

from infra.runs.record import RunRecord
from tasks.report.content import comparison, details, overview
from tasks.report.trees import sample_of_trees

_PARTS = Path(__file__).parent
_OUR_TITLE = " · mcts-dpo</title>".encode()


def render_report(record: RunRecord, other: RunRecord | None = None) -> str:
    """The page of a run. With `other`, that run's scores and settings stand beside its own, under a verdict."""
    names = _names(record, other) if other else [record.name]
    content = overview(record, names[0]) | details(record) | {"trees": sample_of_trees(record)}
    if other:
        content |= {"other": overview(other, names[1]), "verdict": comparison([record, other], names)}
    return _page(record.name, content, "draw.js", "trees.js", "page.js")


def _names(*records: RunRecord) -> list[str]:
    """The shortest ends of two runs' addresses that tell them apart."""
    paths = [record.address.split("/") for record in records]
    length = next((n for n in range(1, max(map(len, paths)) + 1) if paths[0][-n:] != paths[1][-n:]), 1)
    return ["/".join(path[-length:]) for path in paths]


def render_sweep(name: str, rows: list[dict[str, Any]], table: list[list[str]], verdict: str) -> str:
    """The page of a sweep. Each row's `pages` are the names of its runs' reports, which lie beside it."""
    return _page(name, {"name": name, "rows": rows, "table": table, "verdict": verdict}, "draw.js", "sweep.js")


def is_report(file: Path) -> bool:
    """Whether it is a page of ours."""
    if not file.is_file():
        return False
    with file.open("rb") as page:
        return _OUR_TITLE in page.read(1024)


def _page(title: str, content: dict[str, Any], *scripts: str) -> str:
    """One HTML file. Model text travels as JSON with no `<` in it, and the script only makes text nodes of it."""
    style, frame, *code = ((_PARTS / name).read_text("utf-8") for name in ("page.css", "page.html", *scripts))
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    head, _, tail = frame.partition("{{data}}")
    return (
        head.replace("{{style}}", style).replace("{{title}}", html.escape(title))
        + data
        + tail.replace("{{script}}", "\n".join(code))
    )
