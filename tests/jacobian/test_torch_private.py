"""What the package assumes about torch's private names. A failure here means torch has changed."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradwright.jacobian._graph.ops import OPS
from gradwright.jacobian._linalg import products as _products
from gradwright.jacobian._shared import fsdp_private
from gradwright.jacobian._shared import torch_private as private


@pytest.fixture
def x():
    return torch.ones(2, 3, requires_grad=True)


def test_every_node_name_in_the_tables_exists():
    assert [
        name for name in OPS.entries if not (private.is_builtin(name) or OPS[name].identity)
    ] == []


def test_names_of_special_nodes(x):
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import RegisterPostBackwardFunction
    from torch.nn.modules._functions import SyncBatchNorm

    leaf = x.sin().grad_fn.next_functions[0][0]
    assert leaf.name() == private.LEAF
    reentrant = checkpoint(torch.sin, x, use_reentrant=True)
    assert private.is_reentrant_checkpoint(reentrant.grad_fn)
    assert torch.compile(torch.sin, backend="aot_eager")(x).grad_fn.name() == private.COMPILED
    assert fsdp_private.communicates(SyncBatchNorm._backward_cls())
    assert RegisterPostBackwardFunction._backward_cls.__name__ == fsdp_private.FSDP2


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("m", [8, 16, 100])
@pytest.mark.parametrize("n", [4096, 16384, 20001])
@pytest.mark.parametrize("by_column", [False, True])
def test_row_products_by_any_kernel(m, n, by_column, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    rows = torch.randn(n, m).T if by_column else torch.randn(m, n)
    expected = rows.double() @ rows.double().T
    torch.testing.assert_close(
        _products.row_products(rows).double(), expected, rtol=1e-5, atol=1e-3
    )
