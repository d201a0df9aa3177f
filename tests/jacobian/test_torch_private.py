"""What the package assumes about torch's private names. A failure here means torch has changed."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright.jacobian import _torch_private as private
from gradwright.jacobian._graph.ops import OPS
from gradwright.jacobian._linalg import products as _products


@pytest.fixture
def x():
    return torch.ones(2, 3, requires_grad=True)


def test_every_node_name_in_the_tables_exists():
    assert [name for name in OPS.entries if not private.is_builtin(name)] == []


def test_names_of_special_nodes(x):
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import RegisterPostBackwardFunction
    from torch.nn.modules._functions import SyncBatchNorm

    leaf = x.sin().grad_fn.next_functions[0][0]
    assert leaf.name() == private.LEAF
    assert private.variable_of(leaf) is x
    reentrant = checkpoint(torch.sin, x, use_reentrant=True)
    assert reentrant.grad_fn.name() == private.REENTRANT_CHECKPOINT
    assert torch.compile(torch.sin, backend="aot_eager")(x).grad_fn.name() == private.COMPILED
    assert SyncBatchNorm._backward_cls.__name__ == private.SYNC_BATCH_NORM
    assert RegisterPostBackwardFunction._backward_cls.__name__ == private.FSDP2


def test_outputs_and_saved_arguments(x):
    parts = x.split([1, 2], dim=-1)
    assert private.outputs_of(parts[0].grad_fn) == (((2, 1), x.dtype), ((2, 2), x.dtype))
    assert private.saved(x.permute(-1, 0).grad_fn, "dims") == (-1, 0)
    with pytest.raises(private.UnreadableNodeError):
        private.saved(x.sin().grad_fn, "dims")


def test_hooks_can_be_seen(x):
    node, module = x.sin().grad_fn, nn.Identity()
    assert not private.shares_its_place(node.register_hook(print))
    assert private.shares_its_place(node.register_hook(print))
    assert not private.has_tensor_hooks(x)
    assert not private.has_forward_hooks(module)
    x.register_hook(print)
    module.register_forward_pre_hook(print)
    assert private.has_tensor_hooks(x)
    assert private.has_forward_hooks(module)


def test_saved_tensors_can_be_released(x):
    y = x.exp()
    private.release_saved_tensors([y.grad_fn])
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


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
