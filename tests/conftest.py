import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from infra.machine.home import set_default_environment
from tests.support.needs import DATA, require

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
pytest_plugins = ["tests.support.models", "tests.support.services", "tests.support.runs", "tests.support.stand_ins"]
pytest_plugins += ["tests.support.talking"]

# Before anything imports Prefect or boto3: tests see none of the machine's own servers, profiles or credentials.
HOME = tempfile.mkdtemp(prefix="mcts-dpo-tests-")
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "MLFLOW_", "SGLANG_", "OPENAI_"))]:
    del os.environ[name]
os.environ |= {
    "MCTS_DPO_HOME": HOME,
    "PREFECT_HOME": f"{HOME}/prefect",
    "HF_DATASETS_CACHE": f"{HOME}/datasets",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "OMP_NUM_THREADS": "1",  # tests run side by side
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "planted-s3-secret-4711",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_MAX_ATTEMPTS": "1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
set_default_environment()


# Each worker process starts its own servers, so the tests that need a costly one all go to the same worker.
SHARED = {"cluster": "servers", "s3": "servers", "mlflow_server": "servers", "sglang_url": "sglang", "served": "sglang"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        group = next((name for fixture, name in SHARED.items() if fixture in item.fixturenames), item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: item.path.parent.name != "system")  # the long ones first, so that workers end together


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture
def public_data():
    require(DATA.is_dir(), f"the folder of public data sets, {DATA},")
