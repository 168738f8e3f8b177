import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared/data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the project")


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return present
