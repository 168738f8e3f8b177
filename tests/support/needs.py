import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared/data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_data = pytest.mark.usefixtures("public_data")


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")
    return present
