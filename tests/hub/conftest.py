import os

import pytest


@pytest.fixture(scope="session")
def hub_python():
    return os.environ.get("BATCHPROOF_HUB_PYTHON") or pytest.skip(
        "BATCHPROOF_HUB_PYTHON is not set"
    )
