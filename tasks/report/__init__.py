"""Report: one self-contained HTML file about a run."""

import html
import json
from pathlib import Path
from typing import Any

from infra.runs.record import RunRecord
from tasks.report.content import overview, report_content

_PARTS = Path(__file__).parent
_OUR_TITLE = " · mcts-dpo</title>".encode()


def render_report(record: RunRecord, other: RunRecord | None = None) -> str:
    """With `other`, its scores and settings stand beside the run's."""
    content = report_content(record) | {"other": other and overview(other)}
    return _page(record.name, content, "draw.js", "trees.js", "page.js")


def render_sweep(name: str, rows: list[dict[str, Any]], table: list[list[str]]) -> str:
    return _page(name, {"name": name, "rows": rows, "table": table}, "draw.js", "sweep.js")


def is_report(file: Path) -> bool:
    """Whether it is a page of ours."""
    if not file.is_file():
        return False
    with file.open("rb") as page:
        return _OUR_TITLE in page.read(1024)


def _page(title: str, content: dict[str, Any], *scripts: str) -> str:
    """Model text travels as JSON with no `<` in it, and the page's script only ever makes text nodes of it."""
    style, frame, *code = ((_PARTS / name).read_text("utf-8") for name in ("page.css", "page.html", *scripts))
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    head, _, tail = frame.partition("{{data}}")
    return (
        head.replace("{{style}}", style).replace("{{title}}", html.escape(title))
        + data
        + tail.replace("{{script}}", "\n".join(code))
    )
