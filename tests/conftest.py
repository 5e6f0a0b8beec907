import os
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reads the user's data or writes into the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXCL_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("JAXCL_TEST_DATA"):
        pytest.skip("JAXCL_TEST_DATA does not name a folder with the real data sets")
    return Path(os.environ["JAXCL_TEST_DATA"])
