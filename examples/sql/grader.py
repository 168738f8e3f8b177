"""A query is right if it gives the rows that the reference gives. It is a model's code, so it runs in the sandbox."""

import json
import re

from infra.sandbox import Bubblewrap
from mcts_core.config import SandboxConfig

SANDBOX = Bubblewrap(SandboxConfig(seconds=3))
COMPARE = """
import json, sqlite3, sys
from collections import Counter

database, reference, query = json.load(sys.stdin)
connection = sqlite3.connect(":memory:")
connection.executescript(database)
connection.execute("PRAGMA query_only = ON")
wanted, found = connection.execute(reference), connection.execute(query)
if Counter(wanted) == Counter(found):
    print("rows")
else:
    print("columns" if wanted.description == found.description else "runs")
"""


def same_rows(response, problem):
    """1 for the right rows, in any order; 0.4 for the right columns; 0.2 for a query that at least runs."""
    query = re.search(r"(?is)\bSELECT\b.*?(?=;|```|\Z)", response)
    if not query:
        return 0.0
    result = SANDBOX.run(COMPARE, json.dumps([problem.columns["database"], problem.columns["answer"], query[0]]))
    return {"rows": 1.0, "columns": 0.4, "runs": 0.2}.get(result.output.strip(), 0.0)
