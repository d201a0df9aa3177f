"""Ops inside `torch.compile`."""

import copy
import gc
import weakref

import casadi as ca
import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad
from torch.testing import assert_close

from gradwright.bridge import from_casadi, implicit, numpy_op
from tests.bridge.test_diff_function import sq


@pytest.fixture(params=["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    torch.compiler.reset()
    return lambda f, **options: torch.compile(f, backend=request.param, **options)


@pytest.fixture
def x(device):
    return torch.tensor([0.5, 1.0, 1.5], device=device, requires_grad=True)


def scaled_sine(x, scale=1.0):
    assert not torch.compiler.is_dynamo_compiling()
    return scale * np.sin(x)


def make_sine(**options):
    return numpy_op(scaled_sine, lambda g, y, x, scale=1.0: g * scale * np.cos(x), **options)


def assert_same(f, reference, x):
    got, expected = f(x), reference(x)
    assert_close(got, expected)
    assert_close(grad(got.square().sum(), x), grad(expected.square().sum(), x))


def test_without_shapes_the_graph_breaks(compiled, x):
    sine = make_sine()
    assert_same(compiled(lambda x: sq(sine(2 * x)) + 1), lambda x: (2 * x).sin() ** 2 + 1, x)
    gradient = torch.compile(func.grad(lambda x: sine(x).sum()), backend="aot_eager")
    assert_close(gradient(x.detach()), x.cos())
    with pytest.raises(Exception, match="declare its `output_shapes`"):
        compiled(lambda x: sine(x), fullgraph=True)(x)


def test_backward_inside_the_compiled_function(compiled, x):
    def vjp(g, y, x):
        assert not torch.compiler.is_dynamo_compiling()
        return g * np.cos(x)

    sine = numpy_op(np.sin, vjp)
    compiled(lambda x: sine(x).sum().backward())(x)
    assert_close(x.grad, x.cos())


def test_fullgraph_with_changing_shapes_and_keywords(compiled, x):
    sine = make_sine(output_shapes=lambda x, scale: x.shape)
    f = compiled(lambda x, scale: sine(2 * x, scale=scale) + 1, fullgraph=True)
    for size, scale in [(3, 2.0), (4, 3.0), (5, 3.0), (5, 4.0)]:
        x = torch.randn(size, device=x.device, requires_grad=True)
        assert_same(lambda x: f(x, scale), lambda x: scale * (2 * x).sin() + 1, x)  # noqa: B023


def test_two_ops_through_one_compiled_function(compiled, x):
    f = compiled(lambda op, x: op(x), fullgraph=True)
    sine = copy.deepcopy(make_sine(output_shapes=(3,)))
    exp = numpy_op(np.exp, jvp=lambda t, y, x: t[0] * y, output_shapes=(3,))
    assert_same(lambda x: f(sine, x), torch.sin, x)
    assert_same(lambda x: f(exp, x), torch.exp, x)


def test_nested_results_and_residuals(compiled, x):
    calls, alive = [], weakref.WeakSet()

    class Saved:
        pass

    def forward(pair):
        calls.append(pair)
        alive.add(saved := Saved())
        saved.a, saved.b = pair
        return {"index": np.argmax(pair[0]), "product": pair[0] * pair[1]}, saved

    op = numpy_op(
        forward,
        lambda g, y, pair, saved: (g["product"] * saved.b, g["product"] * saved.a),
        residuals=True,
        output_shapes=lambda pair: {
            "product": pair[0],
            "index": torch.empty((), dtype=torch.int64),
        },
    )
    result = compiled(lambda x: op([x, x + 1]), fullgraph=True)(x)
    assert result["index"] == 2
    assert_close(grad(result["product"].sum(), x)[0], 2 * x + 1)
    assert len(calls) == 1
    del result
    gc.collect()
    assert not alive


def test_saved_tensors_may_be_copied(compiled, x):
    f = compiled(make_sine(output_shapes=(3,)), fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        y = f(x)
    assert_close(grad(y.sum(), x)[0], x.cos())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "transform",
    [
        func.vmap,
        func.jacrev,
        lambda f: func.vmap(func.grad(f)),
        lambda f: lambda x: func.jvp(f, (x,), (x,))[1],
        lambda f: func.jacrev(func.jacrev(f)),
    ],
    ids=["vmap", "jacrev", "vmap of grad", "jvp", "hessian"],
)
def test_transforms_inside_a_full_graph(compiled, transform, x):
    sine = make_sine(output_shapes=lambda x: x, second_order="finite_difference")
    f = compiled(transform(lambda x: sine(x)), fullgraph=True)
    assert_close(f(x.detach()), transform(torch.sin)(x))


def test_dual_tensors_keep_their_tangent(compiled, x):
    sine = make_sine(output_shapes=(3,))

    def f(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(sine(forward_ad.make_dual(x, x))).tangent

    assert_close(compiled(f)(x.detach()), x * x.cos())


def test_implicit_and_casadi_in_a_full_graph(compiled, x):
    root = implicit(np.sqrt, lambda x, a: x * x - a, output_shapes=lambda a: a)
    s = ca.SX.sym("s", 3)
    exp = from_casadi(ca.Function("f", [s], [ca.exp(s)]))
    assert_same(compiled(lambda x: exp(root(x)), fullgraph=True), lambda x: x.sqrt().exp(), x)


def test_a_wrong_declaration_is_an_error(compiled, x):
    with pytest.raises(RuntimeError, match=r"shape \(3,\).*declares.*shape \(2,\)"):
        compiled(make_sine(output_shapes=(2,)), fullgraph=True)(x)
