import pytest

import opkiln
from opkiln_runtime.backends.interface import Backend
from tests.runtime.specs import compiled


@pytest.fixture
def ops():
    return compiled()


@pytest.fixture
def dev():
    return opkiln.device()


@pytest.fixture
def backend_calls(dev, monkeypatch):
    """The names of the backend's methods that were called, in order."""
    calls = []

    def record(name):
        method = getattr(dev._backend, name)
        monkeypatch.setattr(dev._backend, name, lambda *args: calls.append(name) or method(*args))

    for name in (*Backend.__abstractmethods__, "borrow"):
        record(name)
    return calls
