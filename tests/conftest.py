import logging
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.kafka", "tests.support.models", "tests.support.rig"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data beside the checkout. Tests that need it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the public data in ../shared")
    return folder


@pytest.fixture(autouse=True)
def _log_handlers_end_with_their_test():
    """A command's handler holds that test's standard error, which is closed afterwards."""
    yield
    for handler in logging.root.handlers[:]:
        if type(handler) is logging.StreamHandler:
            logging.root.removeHandler(handler)
