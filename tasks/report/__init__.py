"""Report: one self-contained HTML file about a run."""

import html
import json
from pathlib import Path

from infra.runs.record import RunRecord
from tasks.report.content import report_content

_PARTS = Path(__file__).parent


def render_report(record: RunRecord) -> str:
    """Model text travels as JSON with no `<` in it, and the page's script only ever makes text nodes of it."""
    data = json.dumps(report_content(record), separators=(",", ":")).replace("<", "\\u003c")
    head, _, tail = (_PARTS / "page.html").read_text(encoding="utf-8").partition("{{data}}")
    head = head.replace("{{style}}", (_PARTS / "page.css").read_text(encoding="utf-8"))
    head = head.replace("{{title}}", html.escape(record.name))
    return head + data + tail.replace("{{script}}", (_PARTS / "page.js").read_text(encoding="utf-8"))
