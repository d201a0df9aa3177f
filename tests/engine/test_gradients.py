"""What `grad` and `Plan.vjp` have in common, on both back ends."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradwright import engine
from tests.engine.graphs import (
    CallsInBackward,
    NumpySquare,
    assert_identical,
    chain,
    leaf,
    reference,
)


@pytest.fixture(params=["grad", "plan"])
def differentiate(request, backend):
    return engine.grad if request.param == "grad" else lambda y, x: engine.Plan(y, x).vjp()


def test_every_kind_of_input_gets_torchs_gradient(differentiate, device, dtype):
    x, unused = leaf(6, device=device, dtype=dtype), leaf(2, device=device, dtype=dtype)
    hidden = x.sin()
    first, skipped, last = hidden.split(2)
    y = (first * last.exp()).sum()
    inputs = [x, unused, x, y, hidden, last, skipped, y * 2]
    gradients = differentiate(y, inputs)
    assert_identical(gradients, reference(y, inputs))
    assert [i for i, g in enumerate(gradients) if g is None] == [1, 6, 7]
    assert x.grad is None


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float64])
def test_a_leaf_of_one_element_is_its_own_output(differentiate, shape, kind):
    x = leaf(*shape, dtype=kind)
    assert_identical(differentiate(x, x), [torch.ones_like(x)])


def test_odd_inputs_and_a_generator_of_them_work(differentiate):
    strided = torch.randn(3, 4).t().requires_grad_()
    sparse = torch.eye(3).to_sparse().requires_grad_()
    inputs = [strided, leaf(0), leaf(2, dtype=torch.complex64), sparse]
    y = sum(x.abs().square().sum() for x in inputs[:3]) + torch.sparse.sum(sparse)
    assert_identical(differentiate(y, iter(inputs)), reference(y, inputs))


def test_a_view_taken_under_no_grad_is_unused_as_an_input_and_refused_as_an_output(differentiate):
    x = leaf(3)
    with torch.no_grad():
        view = x[:1]
    assert differentiate(x.sum(), [view]) == [None]
    with pytest.raises(RuntimeError, match="does not require grad"):
        differentiate(view, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_existing_graph_is_differentiated_in_any_mode(differentiate, mode):
    x = leaf(3)
    y = chain(x, 2).sum()
    with mode():
        gradients = differentiate(y, x)
    assert_identical(gradients, reference(y, x))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: (x.sum(), []), ValueError, "`inputs` must hold at least one"),
        (lambda x: (x.sum(), None), TypeError, "`inputs` must be a Tensor or .* NoneType"),
        (lambda x: (x.sum(), [x, None]), TypeError, r"`inputs\[1\]` must be a Tensor"),
        (lambda x: (x.sum(), [x, 2.0]), TypeError, r"`inputs\[1\]`.*got float"),
        (lambda x: (x.sum(), [x, x.detach()]), RuntimeError, r"`inputs\[1\]` does not require"),
        (lambda x: (1.0, x), TypeError, "got float"),
        (lambda x: (x.sum().detach(), x), RuntimeError, "does not require grad"),
        (lambda x: (x * 2, x), RuntimeError, r"shape \(3,\)"),
        (lambda x: (x[:0], x), RuntimeError, r"shape \(0,\)"),
        (lambda x: (x.sum() * 1j, x), RuntimeError, "complex64"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(differentiate, arguments, error, message):
    x = leaf(3)
    with pytest.raises(error, match=message):
        differentiate(*arguments(x))
    with pytest.raises(error):
        engine.grad_with_options(*arguments(x), False, False, True)
    assert x.grad is None


class OwnError(Exception):
    pass


@pytest.mark.parametrize("source", ["hook", "function", "unpack"])
@pytest.mark.parametrize("error", [OwnError, KeyboardInterrupt])
def test_a_python_exception_comes_through_and_the_next_call_works(differentiate, source, error):
    pending = [error("boom")]

    def fail_once(value=None):
        if pending:
            raise pending.pop()
        return value

    x = leaf(3)
    if source == "function":
        hidden = CallsInBackward.apply(x.sin(), fail_once)
    elif source == "unpack":
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, fail_once):
            hidden = x.sin()
    else:
        hidden = x.sin()
        hidden.register_hook(fail_once)
    with pytest.raises(error, match="boom"):
        differentiate(hidden.sum(), x)
    assert_identical(differentiate(hidden.sum(), x), [x.cos()])


def test_a_freed_graph_gives_torchs_error(differentiate):
    x = leaf(3)
    y = x.sin().sum()
    engine.grad_with_options(y, x, False, False, False)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        differentiate(y, x)


def test_an_overwritten_saved_tensor_gives_torchs_error(differentiate):
    x = leaf(3)
    y = x.sin().sum()
    engine.drop_variable(x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiate(y, x)


def test_checkpointing_recomputes_once(differentiate):
    x, calls = leaf(3), []
    y = checkpoint(lambda t: calls.append(1) or chain(t, 5), x, use_reentrant=False).sum()
    assert_identical(differentiate(y, x), reference(chain(x, 5).sum(), x))
    assert len(calls) == 2


def test_reentrant_checkpointing_gives_torchs_error(differentiate):
    x = leaf(3)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        differentiate(checkpoint(torch.sin, x, use_reentrant=True).sum(), x)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_anomaly_mode_reports_nan(differentiate):
    x = torch.tensor(-1.0, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="returned nan"):
        differentiate(x.sqrt(), x)


def test_threads_share_a_graph_with_python_code_in_it(differentiate):
    x = leaf(8)
    hidden = NumpySquare.apply(chain(x, 5))
    hidden.register_hook(lambda g: g * 2)
    outputs = [hidden.sum(), chain(x, 20).sum()] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda y: differentiate(y, x), outputs))
    assert_identical(results, [reference(y, x) for y in outputs])


def test_a_call_from_inside_another_backward_pass_works(differentiate):
    x, other, results = leaf(3), leaf(3), []
    inner = (x * x.sin()).sum()
    outer = CallsInBackward.apply(other, lambda: results.append(differentiate(inner, x)))
    torch.autograd.grad(outer.sum(), other)
    assert_identical(results, [reference(inner, x)])


@pytest.mark.parametrize("draw", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_chain_of_100_000_nodes_is_differentiated_and_freed(backend, draw):
    y = x = leaf()
    for _ in range(100_000):
        y = y.neg()
    plan = engine.Plan(y, x)
    assert engine.grad(y, x) == [1]
    del y
    assert plan.vjp() == [1]
    if draw:
        assert plan.to_dot().count("NegBackward0") == 100_000
    del plan


@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer holds on to freed memory"
)
@pytest.mark.parametrize("call", ["vjp", pytest.param("all", marks=pytest.mark.slow)])
def test_memory_is_flat_over_100_000_calls(native, call):
    x = leaf(8)
    y = chain(x, 1).sum()
    plan = engine.Plan(y, x)

    def resident_after(calls):
        for _ in range(calls):
            plan.vjp()
            if call == "all":
                engine.grad(y, x)
                engine.Plan(y, x).jacobian()
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(2_000)
    assert resident_after(100_000) - before < 2**20  # 10 bytes a call
