import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from infra.home import set_default_environment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
pytest_plugins = ["tests.support.models", "tests.support.services", "tests.support.runs"]

# Before anything imports Prefect or boto3: tests see none of the machine's own servers, profiles or credentials.
HOME = tempfile.mkdtemp(prefix="mcts-dpo-tests-")
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "MLFLOW_", "SGLANG_", "OPENAI_"))]:
    del os.environ[name]
os.environ |= {
    "MCTS_DPO_HOME": HOME,
    "PREFECT_HOME": f"{HOME}/prefect",
    "HF_DATASETS_CACHE": f"{HOME}/datasets",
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


@pytest.fixture(scope="session", autouse=True)
def _remove_home():
    yield
    shutil.rmtree(HOME, ignore_errors=True)
