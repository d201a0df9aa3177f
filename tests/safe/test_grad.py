import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

from gradwright import safe


@pytest.fixture
def x(device):
    return torch.tensor([1.0, 2.0], device=device, requires_grad=True)


def values(gradients):
    assert isinstance(gradients, list)
    return [None if g is None else g.tolist() for g in gradients]


def test_outputs_are_summed_and_the_result_is_differentiable(x):
    gradients = safe.grad([x.sum(), (x * x).sum()], x)
    assert values(gradients) == [[3, 5]]
    assert values(safe.grad(gradients[0].sum(), x)) == [[2, 2]]
    assert x.grad is None


def test_arguments_come_in_many_shapes(x):
    assert values(safe.grad([x * x], x, torch.ones_like(x))) == [[2, 4]]
    assert values(safe.grad((y for y in [x.sum()]), (t for t in [x, x]))) == [[1, 1], [1, 1]]
    assert safe.grad(x.sum(), []) == []
    by_name = safe.grad(x.sum(), {"x": x, "none": None})
    assert (by_name["x"].tolist(), by_name["none"]) == ([1, 1], None)


def test_inputs_without_a_gradient_give_none_or_zeros(x):
    inputs = [None, 3.0, x.detach(), x.detach().requires_grad_(), x.long(), x]
    assert values(safe.grad(x.sum(), inputs)) == [None] * 5 + [[1, 1]]
    filled = safe.grad(x.sum(), inputs, materialize_grads=True)
    assert values(filled) == [None, None, [0, 0], [0, 0], [0, 0], [1, 1]]
    assert safe.grad(x.sum(), x.detach()) == [None]


def test_constant_outputs_are_dropped_with_their_cotangents(x):
    constant, ones = x.detach(), torch.ones_like(x)
    assert values(safe.grad([constant, x * x, None], x, [7 * ones, ones, None])) == [[2, 4]]
    for outputs in (constant, [constant, constant.sum()], [], 0):
        assert values(safe.grad(outputs, [x, constant, None])) == [[0, 0], [0, 0], None]


def test_gradient_edges_work_as_in_torch(x):
    hidden = x * 3
    edge, y = get_gradient_edge(hidden), (hidden * hidden).sum()
    assert values(safe.grad(get_gradient_edge(y), edge)) == [[6, 12]]
    assert values(safe.grad(edge, x, torch.ones_like(x))) == [[3, 3]]
    assert values(safe.grad(x.sum(), [edge], materialize_grads=True)) == [[0, 0]]


def test_batched_zeros_have_the_batch_dimension(x):
    cotangents = torch.randn(5, 2, device=x.device)
    others = [x.new_ones(3), x.new_ones(3, 1, requires_grad=True)]
    found = safe.grad(
        x * 2, [x, *others], cotangents, is_grads_batched=True, materialize_grads=True
    )
    assert_close(found, [2 * cotangents, x.new_zeros(5, 3), x.new_zeros(5, 3, 1)])
    assert_close(safe.grad(x.detach(), x, cotangents, is_grads_batched=True), [x.new_zeros(5, 2)])


def test_zeros_follow_create_graph(x):
    (zero,) = safe.grad(x.detach().sum(), x)
    zero.mul_(2).sum().backward()
    assert x.grad is None
    assert not safe.grad(x.detach().sum(), x, create_graph=False)[0].requires_grad


def test_repeated_gradients_of_a_line_stay_zero(x):
    y, seen = 2 * x, []
    for _ in range(4):
        (y,) = safe.grad(y.sum(), x)
        seen.append(y.tolist())
    assert seen == [[2, 2], [0, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mode_that_drops_the_graph_is_named(x, mode):
    y = (x * x).sum()
    with mode():
        assert values(safe.grad(y, x)) == [[2, 4]]
        for strict in (False, True):
            with pytest.raises(RuntimeError, match=mode.__name__):
                safe.grad((x * x).sum(), x, strict=strict)


@pytest.mark.parametrize(
    "transform",
    [torch.vmap, lambda f: lambda t: torch.func.jvp(f, (t,), (t,))],
    ids=["vmap", "jvp"],
)
def test_transforms_never_give_silent_zeros(x, transform):
    slope = transform(lambda t: safe.grad((t * t).sum(), t)[0])
    with pytest.raises(RuntimeError, match="hides the graph"):
        slope(x)
    with pytest.raises(RuntimeError, match="hides the graph"):
        slope(x.detach())


def test_inside_func_grad_its_own_argument_works_and_an_outer_tensor_raises(x):
    assert torch.func.grad(lambda t: safe.grad((t**3).sum(), t)[0].sum())(x).tolist() == [6, 12]
    with pytest.raises(RuntimeError, match="hides the graph"):
        torch.func.grad(lambda t: safe.grad((t * x).sum(), x, materialize_grads=True)[0].sum())(x)


def test_errors_for_missing_gradients_carry_the_explanation(x):
    for y, inputs, options in [
        (x.detach().sum(), [x], {"strict": True}),
        (x.sum(), [x[:1]], {"strict": True}),
        (x.sum(), [x, x.detach()], {"allow_unused": False}),
    ]:
        with pytest.raises(RuntimeError) as error:
            safe.grad(y, inputs, **options)
        assert str(safe.explain(y, inputs)[-1]) in str(error.value)
    assert values(safe.grad(x.sum(), [x, x * 2], strict=True)) == [[1, 1], None]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: safe.grad(x.detach(), x, x[:1]), RuntimeError, r"shape \(2,\).*got \(1,\)"),
        (lambda x: safe.grad([x, x], x, x), ValueError, r"one entry per output \(2\), got 1"),
        (lambda x: safe.grad(x, x, [1.0]), TypeError, r"grad_outputs\[0\].*float"),
        (lambda x: safe.grad(x.detach().cpu().numpy(), x), TypeError, "got ndarray"),
        (lambda x: safe.grad(None, x), TypeError, "`outputs` must be"),
        (lambda x: safe.grad(x.sum(), nn.Sequential()), TypeError, r"parameters\(\)"),
        (lambda x: safe.grad(x.sum(), x, is_grads_batched=True), ValueError, "batch dimension"),
        (
            lambda x: safe.grad(x.data, x, remove_no_grad_outputs=False),
            RuntimeError,
            "require grad",
        ),
    ],
)
def test_bad_arguments_are_named(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)


@pytest.mark.real_device
def test_a_chain_of_100_000_nodes_can_be_freed_after_it_was_walked(x):
    y = x
    for _ in range(100_000):
        y = y.neg()
    assert safe.grad(y.sum(), x * 2) == [None]  # Telling None from zeros walks the graph.
    del y
