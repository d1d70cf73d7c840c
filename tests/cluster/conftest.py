"""These tests start servers, and run only under tests/loopback.py. `make test` sees to that."""

import loopback
import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if not loopback.is_isolated():
        pytest.skip("needs a network namespace: run it with tests/loopback.py")
