"""`describe` agrees with a walk in Python, and sees what that cannot."""

import os
import subprocess
import sys

import pytest
import torch

from gradwright import engine


@pytest.fixture(autouse=True)
def _native():
    if engine.backend() != "native":
        pytest.skip("only the native back end describes graphs")


def outputs_of(x, dim=0):
    first, second = x.sin().softmax(dim).split(2)
    return [(first * second.detach()).sum(), second]


def test_nodes_edges_and_shapes_are_torchs(device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    outputs = outputs_of(x)
    graph = engine.describe(iter(outputs))
    assert [(graph.node(n), at) for n, at in graph.roots] == [
        (y.grad_fn, y.output_nr) for y in outputs
    ]
    for number, (name, edges, results) in enumerate(graph.nodes):
        node = graph.node(number)
        assert name == node.name()
        assert [(graph.node(e[0]), e[1]) if e else (None, 0) for e in edges] == list(
            node.next_functions
        )
        assert results == tuple((tuple(m.shape), m.dtype) for m in node._input_metadata)
    ((number, leaf),) = graph.leaves.items()
    assert leaf is x
    assert graph.find(x) == (number, 0)
    assert graph.find(x.cos()) is None


def test_the_key_is_the_structure_and_nothing_else():
    def key(*shape, dtype=torch.float32, outputs=outputs_of):
        return engine.describe(outputs(torch.ones(shape, dtype=dtype, requires_grad=True))).key

    assert key(4, 3) == key(4, 3, outputs=lambda x: outputs_of(x, dim=1))
    others = [key(4, 3), key(4, 2), key(4, 3, 1), key(4, 3, dtype=torch.float64)]
    others += [key(4, 3, outputs=lambda x: outputs_of(x)[::-1]), key(4, 3, outputs=torch.cos)]
    assert len(set(others)) == len(others)


def test_hooks_and_retained_tensors_are_seen_while_they_last():
    a = torch.ones(2, requires_grad=True).sin()
    c = (b := a.cos()).exp()
    handles = [a.register_hook(print), b.grad_fn.register_prehook(print)]
    c.retain_grad()
    graph = engine.describe(c)
    assert [graph.tensor_hooks, graph.node_hooks, graph.retained] == [
        {graph.find(t)[0]} for t in (a, b, c)
    ]
    for handle in handles:
        handle.remove()
    assert not engine.describe(c).tensor_hooks | engine.describe(c).node_hooks


def test_release_frees_the_saved_tensors():
    y = torch.ones(2, requires_grad=True).exp().sum()
    graph = engine.describe(y)
    with pytest.raises(IndexError):
        graph.release([99])
    graph.release(range(len(graph.nodes)))
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


def test_a_tensor_outside_autograd_is_named():
    with pytest.raises(RuntimeError, match=r"outputs\[0\].*does not require grad"):
        engine.describe(torch.ones(2))


def test_jacobian_never_starts_a_build(tmp_path):
    program = """
import torch
from gradwright import engine, jacobian
y = torch.nn.Linear(2, 1)(torch.ones(3, 2))
assert jacobian.explain(y).reader == "python" and engine.describe(y, build=False) is None
"""
    environment = {**os.environ, "GRADWRIGHT_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not list(tmp_path.iterdir())
