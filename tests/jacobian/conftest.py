import pytest
import torch

from gradwright import engine
from gradwright.jacobian._graph import readers
from gradwright.jacobian._graph.ops import OPS
from tests.jacobian.reference import Opaque


@pytest.fixture(params=["native", "python"])
def reader(request, monkeypatch):
    """Read graphs with the engine, and without it."""
    if request.param == "python":
        monkeypatch.setattr(readers, "native_reader", lambda: None)
    elif engine.backend() != "native":
        pytest.skip("the engine's extension cannot be built here")
    return request.param


@pytest.fixture
def in_float64(device, reader):
    """Make tensors and modules in float64, on each device and with each reader."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.set_default_device(None if device.type == "cpu" else device)
    yield
    torch.set_default_device(None)
    torch.set_default_dtype(before)


@pytest.fixture(params=["proved", "measured"])
def finish(request):
    """Applied to the losses, it makes a test cover both ways of establishing ownership."""
    return Opaque.apply if request.param == "measured" else lambda losses: losses


@pytest.fixture(autouse=True)
def own_table_of_ops():
    """A site rule that a test registers goes with that test."""
    entries, version = dict(OPS.entries), OPS.version
    yield
    OPS.entries, OPS.version = entries, version
