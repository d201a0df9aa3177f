"""`numpy_op`: arguments, results, ownership and first derivatives."""

import collections
import copy
import dataclasses
import gc
import pickle
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func
from torch.autograd import grad, gradcheck
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.bridge import numpy_op
from tests.bridge.modes import JACOBIANS

MATRIX = np.array([[1.0, -2.0, 0.5], [0.25, 3.0, -1.0]])
RULES = {
    "vjp": {"vjp": lambda g, y, x: (g @ MATRIX) * np.cos(x)},
    "jvp": {"jvp": lambda t, y, x: (np.cos(x) * t[0]) @ MATRIX.T},
    "jacobian": {"jacobian": lambda y, x: MATRIX * np.cos(x)},
    "differences": {"first_order": "finite_difference"},
}


def mix(x):
    return np.sin(x) @ MATRIX.T


@numpy_op
def sq(x):
    """Square."""
    return x**2


@sq.defvjp
def _(g, y, x):
    return 2 * x * g


@pytest.fixture
def x(device):
    return torch.tensor([1.0, 2.0, 3.0], device=device, dtype=torch.float64, requires_grad=True)


def counting(function, calls):
    def counted(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    return counted


@pytest.mark.parametrize(
    "options", [{}, {"vectorized": True, "copy": False}, {"workers": 2}], ids=str
)
@pytest.mark.parametrize("mode", JACOBIANS)
@pytest.mark.parametrize("rule", RULES)
def test_any_one_rule_serves_every_mode(rule, mode, options, x):
    op = numpy_op(mix, **RULES[rule], **options)
    expected = torch.tensor(MATRIX).to(x) * x.cos()
    assert_close(JACOBIANS[mode](op, x.detach()), expected)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("mode", JACOBIANS)
def test_each_example_keeps_its_own_residuals(mode, vectorized, x):
    op = numpy_op(
        lambda x: (np.sin(x), {"slope": np.cos(x), "note": "kept"}),
        lambda g, y, x, saved: g * saved["slope"],
        residuals=True,
        vectorized=vectorized,
    )
    assert_close(JACOBIANS[mode](op, x.detach()), torch.diag(x.cos()))


@pytest.mark.parametrize(
    "mode", ["backward", "create_graph", "is_grads_batched", "jacrev", "jacfwd"]
)
def test_a_jacobian_rule_runs_once_per_call(mode, x):
    calls = []
    JACOBIANS[mode](numpy_op(mix, jacobian=counting(RULES["jacobian"]["jacobian"], calls)), x)
    assert len(calls) == 1


def test_deriving_a_mode_costs_one_call_per_entry_once(x):
    vjps, jvps = [], []
    func.jacfwd(numpy_op(mix, vjp=counting(RULES["vjp"]["vjp"], vjps)))(x)
    func.jacrev(numpy_op(mix, jvp=counting(RULES["jvp"]["jvp"], jvps)))(x)
    assert (len(vjps), len(jvps)) == (2, 3)


def test_a_large_derived_mode_is_streamed():
    x = torch.rand(4200, dtype=torch.float64)
    assert_close(func.jvp(sq, (x,), (x,))[1], 2 * x * x)


def test_a_vectorized_function_runs_once_under_vmap(x):
    forwards, vjps = [], []
    op = numpy_op(counting(mix, forwards), counting(RULES["vjp"]["vjp"], vjps), vectorized=True)
    func.vmap(func.vmap(func.jacrev(op)))(x.expand(5, 4, 3))
    assert [call[0].shape for call in forwards + vjps] == [(5, 4, 3), (5, 4, 2, 2)]
    with pytest.raises(RuntimeError, match=r"vectorized.*batch axes \(3,\)"):
        func.vmap(numpy_op(np.sum, vectorized=True))(x)


def test_workers_run_examples_at_the_same_time(x):
    barrier = threading.Barrier(3, timeout=30)
    op = numpy_op(
        lambda x: x + 0 * barrier.wait(), lambda g, y, x: g + 0 * barrier.wait(), workers=3
    )
    assert_close(grad(func.vmap(op)(x), x, x)[0], x)


@given(st.sampled_from([0, 1, None]), st.sampled_from([0, 1]), st.booleans(), st.integers(0, 3))
def test_vmap_over_any_axes(a_dim, b_dim, vectorized, size):
    def batched(dim):
        shape = [2] if dim is None else [size, 2] if dim == 0 else [2, size]
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    op = numpy_op(np.multiply, lambda g, y, a, b: (g * b, g * a), vectorized=vectorized)
    args = batched(a_dim), batched(b_dim)
    got = func.vmap(op, (a_dim, b_dim))(*args)
    expected = args[0].movedim(a_dim or 0, 0) * args[1].movedim(b_dim, 0)
    assert_close(got, expected)
    assert_close(grad(got.sin().sum(), args), grad(expected.sin().sum(), args))


def test_shapes_that_differ_under_vmap_are_an_error(x):
    with pytest.raises(RuntimeError, match="must all be the same"):
        func.vmap(numpy_op(lambda x: np.ones(int(x))))(x)


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Box:
    c: object


def nested(scale, pair, table, *, shift=0.0):
    c = table["box"].c
    return {"sum": scale * pair.a + c + shift, "rest": [pair.b * c, np.argmax(c), None, "ok"]}


def nested_vjp(g, y, scale, pair, table, *, shift):
    total, product = g["sum"], g["rest"][0]
    box = Box(total + product * pair.b)
    return None, (scale * total, product * table["box"].c), {"box": box}


def nested_jvp(tangents, y, scale, pair, table, *, shift):
    nothing, (da, db), dtable = tangents
    assert nothing is None
    dc = dtable["box"].c
    return {"sum": scale * da + dc, "rest": [db * table["box"].c + pair.b * dc, None, None, None]}


def nested_jacobian(y, scale, pair, table, *, shift):
    eye = np.eye(3)
    product = None, (None, np.diag(table["box"].c)), {"box": Box(scipy.sparse.diags(pair.b))}
    total = None, (scale * eye, None), {"box": Box(eye)}
    return {"sum": total, "rest": [product, None, None, None]}


@pytest.mark.parametrize(
    "rule", [{"vjp": nested_vjp}, {"jvp": nested_jvp}, {"jacobian": nested_jacobian}], ids=list
)
def test_nested_arguments_results_and_keywords(rule, x):
    op = numpy_op(nested, **rule)

    def f(a, b, c):
        result = op(2.0, Pair(a, b), {"box": Box(c), "n": 1}, shift=torch.ones(()).to(a))
        product, index, *others = result["rest"]
        assert (index.dtype, index.requires_grad, others) == (torch.int64, False, [None, "ok"])
        return result["sum"], product

    args = [torch.randn_like(x, requires_grad=True) for _ in range(3)]
    assert gradcheck(f, args, check_forward_ad=True, check_batched_grad=True)


def test_a_lone_nested_argument_may_get_its_gradient_bare_or_not(x):
    for rule in (lambda g, y, p: (g, -g), lambda g, y, p: ([g, -g],)):
        y = numpy_op(lambda p: p[0] - p[1], rule)([x, 3 * x])
        assert_close(grad(y.sum(), x)[0], torch.full_like(x, -2))


def test_a_keyword_tensor_has_no_silent_zero(x):
    op = numpy_op(lambda x, scale: x * scale, lambda g, y, x, scale: g * scale)
    scale = torch.ones_like(x, requires_grad=True)
    assert_close(grad(op(x, scale=scale).sum(), x)[0], scale)
    with pytest.raises(RuntimeError, match=r"keyword `scale`.*by position"):
        grad(op(x, scale=scale).sum(), scale)
    with pytest.raises(RuntimeError, match="keyword `scale`"):
        func.jvp(lambda scale: op(x, scale=scale), (x,), (x,))


@pytest.mark.parametrize("mode", ["backward", "jacfwd"])
def test_no_rule_is_an_error_when_a_derivative_is_taken(mode, x):
    op = numpy_op(mix)
    assert op(x).requires_grad
    with pytest.raises(RuntimeError, match=r"`mix` has no derivative.*finite_difference"):
        JACOBIANS[mode](op, x)


def test_finite_differences_run_in_double_and_notice_a_function_that_rounds(x):
    single = x.detach().float()
    op = numpy_op(np.sin, first_order="finite_difference")
    assert_close(func.jacrev(op)(single), torch.diag(single.cos()))
    rounding = numpy_op(lambda x: np.sin(x).astype(np.float32), first_order="finite_difference")
    assert_close(func.jacrev(rounding)(x), torch.diag(x.cos()), atol=1e-4, rtol=0)
    small = numpy_op(np.log, first_order="finite_difference", step=1e-13)
    assert_close(func.jacrev(small)(1e-8 * x), torch.diag(1e8 / x))


COMPLEX = {
    "vjp": numpy_op(np.exp, vjp=lambda g, y, z: g * y.conj()),
    "jvp": numpy_op(np.exp, jvp=lambda t, y, z: t[0] * y),
    "jacobian": numpy_op(np.exp, jacobian=lambda y, z: np.diag(y)),
    "not holomorphic": numpy_op(lambda z: z * z * z.conj(), first_order="finite_difference"),
    "to real": numpy_op(np.abs, vjp=lambda g, y, z: g * z / y),
    "to real, jacobian": numpy_op(np.abs, jacobian=lambda y, z: np.diag(z.conj() / y)),
}


@pytest.mark.parametrize("kind", COMPLEX)
def test_complex_inputs_follow_torchs_convention(kind, device):
    z = torch.randn(3, dtype=torch.complex128, device=device, requires_grad=True)
    assert gradcheck(lambda z: COMPLEX[kind](z.conj()).conj(), z, check_forward_ad=True)


def test_real_to_complex(x):
    op = numpy_op(np.fft.fft, vjp=lambda g, y, x: np.fft.ifft(g) * len(g))
    assert gradcheck(op, x, check_forward_ad=True)
    assert op(x.float()).dtype == torch.complex64


def test_a_neg_bit_on_an_input_or_cotangent(x):
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_close(grad(sq(negated), negated, negated)[0], 2 * x * x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_outputs_keep_their_kind_and_take_the_inputs_precision(dtype, x):
    x = x.detach().to(dtype).requires_grad_()
    op = numpy_op(
        lambda x: (np.linalg.solve(np.diag(x), x) * x.astype(float), x > 1, 3),
        lambda g, y, x: g[0],
    )
    y, mask, count = op(x)
    assert (y.dtype, mask.dtype, count.dtype, y.device) == (
        dtype,
        torch.bool,
        torch.int64,
        x.device,
    )
    assert_close(grad(y, x, x)[0], x)
    assert_close(func.jvp(lambda x: op(x)[0], (x,), (x,))[1], x)


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize(
    "view",
    [lambda t: t.T, lambda t: t[0, 0], lambda t: t[:0], lambda t: t[:1, :1].expand(3, 2)],
    ids=["transposed", "0-d", "empty", "expanded"],
)
def test_ordinary_variety(view, copies, device, dtype):
    base = torch.randn(2, 3, device=device, dtype=dtype, requires_grad=True)
    op = numpy_op(lambda x: np.flip(np.flip(x) ** 2), lambda g, y, x: 2 * x * g, copy=copies)
    x = view(base)
    assert_close(op(x), x**2)
    assert_close(grad(op(x).sum(), x)[0], 2 * x)
    assert_close(func.jvp(op, (x.clone(),), (x.clone(),))[1], 2 * x * x)


def test_user_code_owns_its_arrays(x):
    buffer, constant = np.zeros(3), np.full(3, 2.0)

    def forward(x, c):
        x *= c
        buffer[:] = c
        c[:] = 0
        return x, buffer

    def vjp(g, y, x, c, saved):
        g *= (saved + c) / 2
        y[:] = x[:] = c[:] = saved[:] = -1
        return g, None

    op = numpy_op(forward, vjp, residuals=True)
    y = op(x, constant)
    assert constant.tolist() == [2, 2, 2]
    constant[:] = 7
    op(x, constant)
    for _ in range(2):
        assert grad(y.sum(), x, retain_graph=True)[0].tolist() == [2, 2, 2]
    assert (x.tolist(), y.tolist()) == ([1, 2, 3], [2, 4, 6])


@pytest.mark.parametrize("copies", [True, False])
def test_changing_an_input_or_output_in_place_is_torchs_error(copies, x):
    op = numpy_op(np.exp, lambda g, y, x: g * y, copy=copies)
    for changed in (0, 1):
        h = x * 1
        y = op(h)
        (h, y)[changed].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_without_copies_memory_is_shared_but_read_only():
    seen = []

    def forward(x):
        seen.extend([x, x**2])
        return seen[-1]

    def vjp(g, y, x):
        seen.extend([g, y, 2 * x * g])
        return seen[-1]

    x, g = torch.ones(5, requires_grad=True), torch.ones(5)
    y = numpy_op(forward, vjp, copy=False)(x)
    (dx,) = grad(y, x, g)
    assert [a.ctypes.data for a in seen] == [t.data_ptr() for t in (x, y, g, y, dx)]
    with pytest.raises(ValueError, match="read-only"):
        numpy_op(lambda x: np.negative(x, out=x), copy=False)(x)


def test_without_copies_results_still_alias_nothing(x):
    same, first, second = numpy_op(lambda x: (x, (y := 2 * x), y[:2]), copy=False)(x.detach())
    same.zero_()
    first.zero_()
    assert (x.tolist(), second.tolist()) == ([1, 2, 3], [2, 4])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"vjp": lambda g, y, a, b: (g, np.eye(3))}, r"`b`.*vjp.*\(3, 3\).*\(3,\).*broadcast"),
        ({"vjp": lambda g, y, a, b: g}, "`a`.*`b`"),
        ({"jvp": lambda t, y, a, b: np.ones(2)}, r"output, jvp.*\(2,\).*\(3,\)"),
        ({"jacobian": lambda y, a, b: (np.eye(3), a)}, r"`b`.*jacobian.*\(3,\).*\(3, 3\)"),
    ],
)
def test_a_wrong_rule_result_names_the_culprit(rule, message, x):
    with pytest.raises(RuntimeError, match=message):
        numpy_op(lambda a, b: a + b, **rule)(x, x).sum().backward()
    assert x.grad is None


@pytest.mark.parametrize(
    "options",
    [
        {"vjp": 3},
        {"second_order": "exact"},
        {"first_order": True},
        {"workers": 0},
        {"step": -1},
        {"output_shapes": 3},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}`"):
        numpy_op(np.sin, **options)


def test_bad_results_are_named(x):
    with pytest.raises(TypeError, match=r"\(output, saved\)"):
        numpy_op(np.sin, residuals=True)(x)
    with pytest.raises(TypeError, match=r"output\['fit'\].*type object"):
        numpy_op(lambda x: {"fit": object()})(x)


@pytest.mark.parametrize("workers", [1, 2])
def test_user_exceptions_pass_through(workers, x):
    def picky(x):
        if x > 2:
            raise KeyError("too large")
        return x

    op = func.vmap(numpy_op(picky, workers=workers))
    with pytest.raises(KeyError, match="too large") as caught:
        op(x)
    assert "picky" in "".join(traceback.format_tb(caught.tb))
    assert_close(op(x[:2]), x[:2])


def mix_vjp(g, y, x):
    return (g @ MATRIX) * np.cos(x)


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decorated, self.built = sq, numpy_op(mix, mix_vjp)
        self.bound = numpy_op(self.scale, first_order="finite_difference")
        self.factor = 2

    def scale(self, x):
        return self.factor * x

    def forward(self, x):
        return self.bound(self.built(self.decorated(x)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_module_holding_ops_can_be_copied(clone, x):
    module = Holder()
    twin = clone(module)
    twin.factor = 4
    assert_close(func.jacrev(twin)(x), 2 * func.jacrev(module)(x))


def test_the_decorator_takes_options_and_keeps_the_name():
    @numpy_op(copy=False)
    def double(x):
        return 2 * x

    double.defjvp(lambda t, y, x: 2 * t[0])
    assert func.grad(double)(torch.tensor(1.0)) == 2
    assert (sq.__name__, sq.__doc__) == ("sq", "Square.")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, x):
    checkpoint(lambda x: sq(sq(x)), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, 4 * x**3)


def test_gradient_edges(x):
    h = 3 * x
    y = sq(h)
    edges = [get_gradient_edge(h), get_gradient_edge(y)]
    dh, dy = grad(y, edges, torch.eye(3).to(x), is_grads_batched=True)
    assert_close((dh, dy), (torch.diag(2 * h), torch.eye(3).to(x)))


@pytest.mark.real_device
def test_autocast_and_inference_mode(device):
    layer, x = torch.nn.Linear(3, 3, device=device), torch.randn(4, 3, device=device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        got, expected = sq(layer(x)), layer(x) * layer(x)
    assert_close(got, expected)
    assert_close(grad(got.sum(), layer.bias), grad(expected.sum(), layer.bias))
    with torch.inference_mode():
        assert_close(func.vmap(sq)(x + 1), (x + 1) ** 2)


def test_calls_from_several_threads(x):
    def work(scale):
        return JACOBIANS["is_grads_batched"](sq, scale * x.detach())

    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(work, range(20))):
            assert_close(result, torch.diag(2 * scale * x))


@pytest.mark.parametrize("wrap", [lambda op: op, func.vmap], ids=["plain", "vmap"])
def test_nothing_outlives_the_graph_without_the_garbage_collector(wrap, x):
    class Saved:
        pass

    alive = weakref.WeakSet()

    def forward(x):
        alive.add(saved := Saved())
        return x, saved

    op = numpy_op(forward, lambda g, y, x, saved: g, residuals=True)
    gc.disable()
    try:
        y = wrap(op)(x)
        y.sum().backward()
        assert alive
        del y
        assert not alive
    finally:
        gc.enable()


def test_rules_see_containers_as_the_call_left_them():
    options, saved = {"factors": [2.0]}, {}

    def scale(x, options):
        saved["factor"] = options["factors"][0]
        return x * saved["factor"] ** 2, saved

    def scale_vjp(g, y, x, options, saved):
        return g * options["factors"][0] * saved["factor"], None

    op, x = numpy_op(scale, scale_vjp, residuals=True), torch.ones((), requires_grad=True)
    first = op(x, options)
    options["factors"][0] = 5.0
    assert grad(first + op(x, options), x)[0].item() == 4 + 25
