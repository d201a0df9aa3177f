import pytest
import torch

from tests.jacobian.reference import Opaque


@pytest.fixture
def in_float64(device):
    """Make tensors and modules in float64, on each device."""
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
