"""leap-c's protocol: `DiffFunction` and `create_autograd_function`."""

import copy
import dataclasses
import gc
import pickle
import traceback
import weakref
from types import SimpleNamespace

import casadi
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch
from torch import func
from torch.autograd import functional, grad, gradcheck
from torch.testing import assert_close

from gradwright.bridge import DiffFunction, create_autograd_function


class Square(DiffFunction):
    def forward(self, ctx, x):
        ctx = SimpleNamespace() if ctx is None else ctx
        ctx.x = x
        return ctx, x**2

    def backward(self, ctx, g):
        return 2 * ctx.x * g


SquareFn = create_autograd_function(Square())


def sq(x):
    return SquareFn.apply(None, x)[1]


def make(forward, backward=lambda ctx, *cotangents: None):
    return create_autograd_function(SimpleNamespace(forward=forward, backward=backward)).apply


@pytest.fixture
def x(device, dtype):
    return torch.tensor([1.0, 2.0, 3.0], device=device, dtype=dtype, requires_grad=True)


def test_value_and_gradient(x):
    assert issubclass(SquareFn, torch.autograd.Function)
    y = sq(x)
    assert_close(y, x**2)
    assert_close(grad(y.sum(), x)[0], 2 * x)


@pytest.mark.parametrize("ctx", [SimpleNamespace(), {}, None, (1, 2), object()])
def test_the_caller_gets_the_very_ctx(ctx, x):
    returned, y = make(lambda _, x: (ctx, 2 * x), lambda _, g: 2 * g)(None, x)
    assert returned is ctx
    assert_close(grad(y.sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.parametrize("kind", [SimpleNamespace, dict])
def test_needs_input_grad_has_the_ctx_slot_first(kind, x):
    apply = make(lambda _, a, b, c, d: (kind(), a * b), lambda ctx, g: (None, g, None, None))
    ctx, y = apply(None, x.detach(), x, None, "text")
    y.sum().backward()
    needs = ctx["needs_input_grad"] if kind is dict else ctx.needs_input_grad
    assert needs == (False, False, True, False, False)


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object = None


class Plain:
    pass


class Owner:
    released = 0

    def __del__(self):
        Owner.released += 1


def _rebind(ctx, x):
    ctx.x = x


CONTEXTS = {
    "attribute": (Plain, _rebind, lambda c: c.x),
    "slots": (Slotted, _rebind, lambda c: c.x),
    "finalizer": (Owner, _rebind, lambda c: c.x),
    "dict": (dict, lambda c, x: c.update(x=x), lambda c: c["x"]),
    "list": (list, list.append, lambda c: c[-1]),
    "buffer": (lambda: {"x": np.zeros(())}, lambda c, x: np.copyto(c["x"], x), lambda c: c["x"]),
    "nested": (lambda: Slotted(Plain()), lambda c, x: _rebind(c.x, x), lambda c: c.x.x),
    "cycle": (dict, lambda c, x: c.update(x=x, me=c), lambda c: c["me"]["x"]),
}


@pytest.mark.parametrize("kind", CONTEXTS)
def test_reusing_a_ctx_does_not_disturb_an_earlier_backward(kind):
    new, write, read = CONTEXTS[kind]

    def forward(ctx, x):
        write(ctx, x)
        return ctx, x**2

    apply = make(forward, lambda ctx, g: 2 * read(ctx) * g)
    a, b = torch.tensor(1.0, requires_grad=True), torch.tensor(10.0, requires_grad=True)
    ctx, first = apply(new(), a)
    again, second = apply(ctx, b)
    assert again is ctx
    for _ in range(2):
        assert [g.item() for g in grad(first + second, (a, b), retain_graph=True)] == [2, 20]
    assert read(ctx) == 10


def test_a_copy_of_a_ctx_does_not_run_its_finalizer(x):
    gc.collect()
    before = Owner.released
    ctx, y = SquareFn.apply(Owner(), x)
    SquareFn.apply(ctx, 2 * x)
    y.sum().backward()
    del y
    gc.collect()
    assert Owner.released == before


@pytest.mark.parametrize(
    "second",
    [
        lambda f, x: functional.hessian(f, x),
        lambda f, x: functional.hessian(f, x, vectorize=True),
        lambda f, x: func.hessian(f)(x),
        lambda f, x: func.jacrev(func.jacrev(f))(x),
        lambda f, x: func.jacfwd(func.jacfwd(f))(x),
        lambda f, x: func.jacrev(func.jacfwd(f))(x),
    ],
)
def test_a_second_derivative_raises(second, x):
    with pytest.raises(RuntimeError, match="`Square` has no second derivative"):
        second(lambda x: sq(x).sum(), x)


def test_it_raises_when_taken_and_not_at_create_graph(x):
    y = sq(x).sum()
    (slope,) = grad(y, x, create_graph=True)
    assert_close(slope, 2 * x)
    with pytest.raises(RuntimeError, match="second derivative"):
        (y + slope.square().sum()).backward()
    assert x.grad is None


def test_the_double_backward_trick_is_exact_even_if_zero_cotangents_give_none(x):
    apply = make(lambda _, x: ({"x": x}, x**2), lambda c, g: 2 * c["x"] * g if g.any() else None)
    _, tangent = functional.jvp(lambda x: apply(None, x)[1], x, torch.ones_like(x))
    assert_close(tangent, 2 * x)


def test_transforms_and_batched_gradients(x):
    expected = torch.diag(2 * x)
    eye = torch.eye(3).to(x)
    assert_close(grad(sq(x), x, eye, is_grads_batched=True)[0], expected)
    assert_close(func.jacrev(sq)(x), expected)
    assert_close(func.jacfwd(sq)(x), expected)
    assert_close(func.grad(lambda x: sq(x).sum())(x), 2 * x)
    assert_close(func.vjp(sq, x)[1](eye[1])[0], expected[1])
    assert_close(func.vmap(func.grad(sq))(x), 2 * x)


def test_under_vmap_each_example_has_its_own_ctx(x):
    seen = []

    def f(x):
        ctx, y = SquareFn.apply(SimpleNamespace(), x)
        seen.extend(ctx)
        return y

    assert_close(func.vmap(f)(x), x**2)
    assert [ctx.x for ctx in seen] == [1, 2, 3]


def test_forward_cannot_change_the_callers_tensor(x):
    def forward(ctx, x):
        x *= 2
        return ctx, scipy.linalg.solve(np.diag([1, 2, 3]).astype(x.dtype), x, overwrite_b=True)

    make(forward)(None, x)
    assert x.tolist() == [1, 2, 3]


def test_changing_an_input_or_output_in_place_keeps_the_old_gradient(x):
    def forward(ctx, x):
        y = np.exp(x)
        return {"x": x, "y": y}, y

    h = x * 1
    _, y = make(forward, lambda ctx, g: g * (ctx["y"] + np.exp(ctx["x"])) / 2)(None, h)
    h.mul_(10)
    y.add_(5)
    assert_close(grad(y.sum(), x)[0], x.exp())


def test_reused_buffers_and_views_are_copied():
    buffer = np.zeros(3)

    def write(value):
        buffer[:] = value
        return buffer

    apply = make(lambda _, x: (None, write(x), buffer[:2]), lambda _, g, h: write(g))
    x = torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)
    _, y, view = apply(None, x)
    (first,) = grad(y, x, x)
    grad(apply(None, 7 * x)[1].sum(), x)
    assert y.tolist() == first.tolist() == [1, 2, 3]
    y.clamp_(max=0)
    assert view.tolist() == [1, 2]


def test_backward_cannot_change_the_cotangent(x):
    def backward(ctx, g):
        g *= 3
        return g

    b = torch.zeros_like(x, requires_grad=True)
    (make(lambda _, x: (None, 3 * x), backward)(None, x)[1] + b).sum().backward()
    assert (x.grad.tolist(), b.grad.tolist()) == ([3, 3, 3], [1, 1, 1])


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ((np.ones(3), np.ones((3, 3))), r"`b`.*shape \(3, 3\), but shape \(3,\)"),
        ((np.ones(3),), r"length 1.*`a`.*`b`"),
        (np.ones((2, 3)), r"ndarray.*`a`.*`b`"),
        ((np.ones(3),) * 3, "length 3"),
        ((np.ones(3), "text"), r"`b`.*str"),
    ],
)
def test_a_wrong_gradient_is_an_error_naming_the_input(returned, message, x):
    _, y = make(lambda ctx, a, b: (ctx, a + b), lambda ctx, g: returned)(None, x, x)
    with pytest.raises(RuntimeError, match=message):
        y.sum().backward()
    assert x.grad is None


def test_a_column_is_accepted_and_so_are_trailing_nones(x):
    _, y = make(lambda _, x: (None, x), lambda _, g: (casadi.DM(g), None, None))(None, x)
    assert_close(grad(y, x, x)[0], x)


def test_nested_arguments_and_results_are_tracked(x):
    def forward(ctx, scale, pair, table):
        return None, None, {"sum": scale * pair[0] + table["b"], "both": [pair[1], np.arange(2)]}

    def backward(ctx, nothing, g):
        assert nothing is None
        return None, [2 * g["sum"], g["both"][0]], {"b": g["sum"]}

    def f(a, b, c):
        _, nothing, result = make(forward, backward)(None, 2.0, (a, b), {"b": c})
        assert nothing is None
        assert not result["both"][1].requires_grad
        return result["sum"], result["both"][0]

    assert gradcheck(f, [x.detach().double().clone().requires_grad_() for _ in range(3)])


RESULTS = {
    "float": 0.1,
    "DM": casadi.DM([0.1, 0.2]),
    "filtfilt": scipy.signal.filtfilt([0.5, 0.5], [1], np.arange(20) / 7),
    "reversed singleton": np.ones((1, 2))[::-1],
    "big-endian": np.array([0.1, 0.2], dtype=">f8"),
    "read-only": np.broadcast_to(0.1, (2, 2)),
    "0-d": np.array(0.1),
    "empty": np.zeros((0, 2)),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_results_are_converted_without_loss(kind, x):
    _, y = make(lambda _, x: (None, RESULTS[kind]))(None, x)
    assert (y.dtype, y.device) == (torch.float64, x.device)
    assert y.tolist() == np.asarray(RESULTS[kind]).tolist()


@pytest.mark.real_device
def test_unusable_values_are_named(x):
    with pytest.raises(TypeError, match=r"output\[1\].*masked array"):
        make(lambda _, x: (None, x, np.ma.masked_less(x, 2)))(None, x)
    with pytest.raises(TypeError, match=r"sparse tensor for argument 0 \(`x`\)"):
        sq(x.to_sparse())
    with pytest.raises(TypeError, match=r"meta tensor for argument 0 \(`x`\)"):
        sq(x.to("meta"))
    with pytest.raises(TypeError, match=r"expected a tuple \(ctx, \*outputs\)"):
        make(lambda _, x: x)(None, x)
    with pytest.raises(TypeError, match=r"apply\(None"):
        SquareFn.apply(x)
    with pytest.raises(TypeError, match="`forward` method"):
        create_autograd_function(np.sin)
    with pytest.raises(TypeError, match="instance"):
        create_autograd_function(Square)


def test_each_gradient_takes_its_inputs_dtype(x):
    half = x.detach().bfloat16().requires_grad_()
    y = sq(half)
    assert y.dtype == torch.float32
    assert_close(grad(y.sum(), half)[0], 2 * half)


def test_unused_outputs_get_zero_cotangents(x):
    seen = []
    apply = make(lambda _, x: (None, x, x[:2], x > 1), lambda _, *g: seen.extend(g) or g[0])
    _, y, _, mask = apply(None, x)
    y.sum().backward()
    assert (mask.dtype, mask.requires_grad) == (torch.bool, False)
    assert [g.tolist() for g in seen] == [[1, 1, 1], [0, 0], [0, 0, 0]]


def test_an_inference_tensor_may_be_an_input(x):
    with torch.inference_mode():
        data = torch.ones_like(x)
    _, y = make(lambda _, a, b: (None, a + b), lambda _, g: (g, g))(None, data, x)
    assert_close(grad(y.sum(), x, create_graph=True)[0], data)


def test_user_exceptions_keep_their_traceback(x):
    def failing_backward(ctx, g):
        raise ZeroDivisionError

    _, y = make(lambda _, x: (None, x), failing_backward)(None, x)
    with pytest.raises(ZeroDivisionError) as caught:
        y.sum().backward()
    assert "failing_backward" in "".join(traceback.format_tb(caught.tb))
    assert_close(grad(sq(x).sum(), x)[0], 2 * x)


def test_the_class_survives_pickle_and_deepcopy(x):
    for twin in (pickle.loads(pickle.dumps(SquareFn)), copy.deepcopy(SquareFn)):
        assert_close(grad(twin.apply(None, x)[1].sum(), x)[0], 2 * x)


def test_the_ctx_dies_with_the_graph_without_the_garbage_collector(x):
    gc.disable()
    try:
        ctx, y = SquareFn.apply(Plain(), x)
        alive = weakref.ref(ctx)
        y.sum().backward()
        del ctx, y
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [0, 3, 5000])
@pytest.mark.parametrize("order", ["C", "F"])
def test_each_backward_gets_the_ctx_as_forward_left_it(size, order):
    def scribble(ctx, g):
        ctx.x *= 2 * g
        return ctx.x

    apply = make(lambda _, x: (SimpleNamespace(x=x.copy(order)), x * x), scribble)
    x = torch.randn(2, size, dtype=torch.float64, requires_grad=True)
    y = apply(None, x)[1]
    for _ in range(3):
        assert_close(grad(y.sum(), x, retain_graph=True)[0], 2 * x)


def test_a_list_as_gradient_and_then_other_kinds_of_pass(x):
    y = make(lambda _, x: ({"x": x}, x * x), lambda ctx, g: list(2 * ctx["x"] * g))(None, x)[1]
    assert_close(grad(y.sum(), x, retain_graph=True)[0], 2 * x)
    rows = torch.eye(3, dtype=x.dtype, device=x.device)
    assert_close(grad(y, x, rows, is_grads_batched=True)[0], 2 * x.diag())
