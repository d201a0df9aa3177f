"""FSDP2 frees a model's weights after a backward pass, and a second derivative would read them."""

import subprocess
import sys

PROGRAM = """
import pytest, torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from gradwright import safe

class Waves(nn.Module):
    def __init__(self, trained):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor([1.0, 2.0]), requires_grad=trained)

    def forward(self, x):
        return (self.rate * x).sin().sum(1)

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x, rate = torch.rand(5, 2, requires_grad=True), torch.tensor([1.0, 2.0])
for trained in (True, False):
    model = fully_shard(Waves(trained), mesh=init_device_mesh("cpu", (1,)))
    slopes = safe.derivative(model(x), x)
    torch.testing.assert_close(slopes, rate * (rate * x).cos())
    for second in (
        slopes.sum().backward,
        lambda: safe.laplacian(model(x), x),
        lambda: safe.forward_laplacian(model, x)[2].sum().backward(),
    ):
        with pytest.raises(RuntimeError, match="FSDP"):
            second()
torch.testing.assert_close(safe.laplacian(Waves(True)(x), x), -(rate * x).sin() @ rate**2)
dist.destroy_process_group()
"""


def test_a_sharded_model_gives_one_derivative_and_then_an_error():
    assert subprocess.run([sys.executable, "-c", PROGRAM], check=False).returncode == 0
