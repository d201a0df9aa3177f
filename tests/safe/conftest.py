import warnings

import pytest

from gradwright.safe import DisconnectedGradientWarning
from gradwright.safe._fields.forward import carry, laplacian


@pytest.fixture(autouse=True)
def _unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DisconnectedGradientWarning)
        warnings.filterwarnings("error", "There is a performance drop")
        yield


def spy(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args[0]) or original(*args))
    return calls


@pytest.fixture
def backward_passes(monkeypatch):
    """Has an entry if `forward_laplacian` took backward passes through the whole function."""
    return spy(monkeypatch, laplacian, "_by_backward_passes")


@pytest.fixture
def general_steps(monkeypatch):
    """The ops that `forward_laplacian` differentiated without a rule of their own."""
    return spy(monkeypatch, carry, "general_rule")
