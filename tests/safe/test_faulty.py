"""Ops whose derivatives torch gets wrong, against finite differences."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright import safe
from tests.shared.orders import first_wrong_order, torch_gradients


def safe_gradients(y, inputs):
    return [None if g is None else g.to_dense() for g in safe.grad(y, inputs)]


def fixed(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel(), dtype=torch.float64).sin().view(shape)


def batch_norm(x, weight=None, bias=None):
    return F.batch_norm(x, None, None, weight, bias, training=True)


# A tuple is the shape of a random operand, and a list holds an operand's values.
CASES = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (2, 3), w, b, 0.1), (2, 2, 3), (2, 3), (2, 3)),
    "bare layer_norm": (lambda x: F.layer_norm(x, (4,)), (4,)),
    "layer_norm by its bias": (lambda b: F.layer_norm(fixed(2, 3).to(b), (3,), None, b), (3,)),
    "batch_norm": (batch_norm, (4, 2, 2), (2,), (2,)),
    "batch_norm by its bias": (lambda x, b: batch_norm(x, None, b), (4, 2), (2,)),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w), (2, 2, 4), (2,)),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), (3, 2, 2), (3, 1, 1)),
    "weight_norm by columns": (lambda v, g: torch._weight_norm(v, g, 1), (3, 2), (1, 2)),
    "logcumsumexp": (lambda x: x.logcumsumexp(-1), (2, 5)),
    "logaddexp": (lambda a, b: a.logaddexp(b - torch.inf) + a.logaddexp(b), (2, 3), (3,)),
    "logaddexp2": (lambda a, b: a.logaddexp2(b + 2000) - 2000 + a.logaddexp2(b), (3,), ()),
    "sinc": (torch.sinc, [0, 0.2, -1.3]),
    "mish": (F.mish, [0, -1.3, 30, 800]),
    "i1": (torch.special.i1, [0, 0.2, -1.3]),
    "pdist": (lambda x: F.pdist(x) + F.pdist(x[[0, 0, 1]], 3), (3, 2)),
    "pow": (torch.pow, [0.5, 2.0], [0, 1.5]),
    "pow by constants": (lambda x: x ** torch.arange(4).to(x), [[0.0], [1.5]]),
    "attention": (F.scaled_dot_product_attention, (1, 1, 2, 2), (1, 1, 3, 2), (1, 1, 3, 2)),
    "causal attention in groups": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        (1, 4, 2, 2),
        (1, 2, 2, 2),
    ),
    "masked attention": (
        lambda x: F.scaled_dot_product_attention(x, x, x, fixed(3, 3).to(x.device) < 0, scale=0.3),
        (1, 1, 3, 2),
    ),
    "det": (torch.det, [[1, 2, 3], [2, 4, 6], [0, 1, 1]]),
    "larger det": (torch.det, [[1, 1, 0, 2], [1, 1, 0, 2], [0, 1, 3, 1], [0, 0, 0, 0]]),
}


def case(name, device="cpu"):
    function, *operands = CASES[name]
    make = {tuple: torch.randn, list: torch.tensor}
    return function, [make[type(x)](x, dtype=torch.float64).to(device) for x in operands]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.real_device
@pytest.mark.usefixtures("exact_weight_norm")
def test_corrected_ops_are_right_at_every_order(name, device):
    assert first_wrong_order(*case(name, device), 4, safe_gradients) is None


@pytest.mark.parametrize("name", CASES)
def test_a_plain_backward_pass_may_take_the_last_order(name):
    assert first_wrong_order(*case(name), 3, safe_gradients, {2: torch_gradients}) is None


@pytest.mark.parametrize("name", ["layer_norm", "bare layer_norm", "batch_norm", "instance_norm"])
def test_a_plain_pass_may_take_the_first_order_of_a_normalisation(name, device):
    plain = {0: torch_gradients, 2: torch_gradients}
    assert first_wrong_order(*case(name, device), 3, safe_gradients, plain) is None


def test_the_comparison_sees_an_error_of_one_part_in_a_thousand():
    def skewed(y, inputs):
        return [1.001 * g for g in torch_gradients(y, inputs)]

    assert first_wrong_order(torch.exp, [fixed(9) * 2], 3, torch_gradients, {1: skewed}) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda values, x: (sparse(values) @ x[:3, None]).sin(),
        lambda values, x: sparse(values).coalesce().values().sin(),
        lambda values, x: (sparse(values) * sparse(values)).to_dense(),
        lambda values, x: (values * x).view(2, 2).to_sparse_csr().values().sin(),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_values_of_a_sparse_matrix_have_their_second_derivative(use):
    def function(x):
        return use(x.sin(), x)

    assert first_wrong_order(function, [fixed(4) + 2], 2) == 2
    assert first_wrong_order(function, [fixed(4) + 2], 2, safe_gradients) is None


def sparse(values):
    return torch.sparse_coo_tensor([[2, 0, 1, 0], [1, 2, 1, 2]], values, (3, 3))


@pytest.mark.parametrize(
    ("change", "values"),
    [
        (lambda view, x: view.pow_(x[:, 1]), [2.0, 0.0]),
        (lambda view, x: view.sinc_(), [0.0, 1.0]),
        (lambda view, x: F.mish(view, inplace=True), [800.0, 1.0]),
    ],
)
def test_a_faulty_op_in_place_on_a_view_is_refused_where_the_fault_strikes(change, values):
    def hessian(values):
        x = torch.tensor([values], dtype=torch.float64, requires_grad=True)
        h = x.clone()
        change(h[:, 0], x)
        return safe.hessian(h[:, 0], x)[0]

    def plain(x):
        return change(x[None, 0].clone(), x[None]).sum()

    with pytest.raises(RuntimeError, match="in place on a view"):
        hessian(values)
    point = torch.tensor([0.7, 1.5], dtype=torch.float64)
    assert_close(hessian(point.tolist()), torch.autograd.functional.hessian(plain, point))


class PlainLayerNorm(nn.LayerNorm):
    def forward(self, x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "operator",
    [
        safe.laplacian,
        safe.hessian,
        lambda y, x: safe.derivative(y[:, 0], x, 3),
        lambda y, x: safe.divergence(safe.curl(y, x) * y, x),
        lambda y, x: safe.hvp(y.sum(), x, x)[0],
    ],
)
@pytest.mark.real_device
def test_training_through_layer_norm_matches_the_formula(operator, checkpointed, device):
    def run(norm):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), norm(5), nn.Tanh(), nn.Linear(5, 3, bias=False))
        model.to(device, torch.float64)
        x = fixed(4, 3).to(device).requires_grad_()
        result = operator(
            checkpoint(model, x, use_reentrant=False) if checkpointed else model(x), x
        )
        result.square().sum().backward()
        return result, [p.grad for p in model.parameters()]

    assert_close(run(nn.LayerNorm), run(PlainLayerNorm))


def test_correcting_keeps_low_precision_batched_cotangents_and_transforms():
    x = torch.randn(3, 4, dtype=torch.bfloat16, requires_grad=True)
    y = F.layer_norm(x, (4,)).sin().sum(1)
    assert_close(safe.derivative(y, x), torch.autograd.grad(y.sum(), x)[0], atol=0.05, rtol=0.05)

    x, cotangents = fixed(3, 4).requires_grad_(), torch.randn(2, 3, 4, dtype=torch.float64)
    y = F.layer_norm(x, (4,))
    found = safe.grad(y, x, cotangents, is_grads_batched=True)
    assert_close(found, torch.autograd.grad(y, x, cotangents, is_grads_batched=True))

    def slope(t):
        return safe.grad(F.layer_norm(t, (4,)).sin().sum(), t)[0].square().sum()

    assert_close(torch.func.grad(slope)(x), torch.autograd.grad(slope(x), x)[0])


def unpooled(x, stride):
    pooled, indices = F.max_pool1d(x[None], 2, stride, return_indices=True)
    return F.max_unpool1d(pooled, indices, 2, stride)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: unpooled(x, stride=1),
        lambda x: torch.normal(x, 1.0),
        lambda x: torch.ldexp(x, torch.tensor(-2)),
        lambda x: x.as_strided_scatter(x.new_ones(2), (2,), (2,)),
    ],
)
def test_a_wrong_first_derivative_is_refused(function):
    x = torch.tensor([0.0, 3.0, 1.0, 2.0], requires_grad=True)
    for call in (
        lambda y: safe.derivative(y, x),
        lambda y: safe.hvp(y.sum(), x, x),
        lambda y: safe.grad(y.sum(), x, create_graph=False),
    ):
        with pytest.raises(RuntimeError, match=r"torch's derivative of `\w+` is wrong"):
            call(function(x))
    assert safe.derivative(unpooled(x, stride=2), x).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "operator",
    [
        safe.hessian,
        safe.laplacian,
        lambda y, x, **options: safe.derivative(y, x, 2, **options),
        lambda y, x, **options: safe.hvp(y.sum(), x, x.detach(), **options)[0],
    ],
)
def test_logcumsumexp_with_zeros_in_its_cotangent(operator, create_graph):
    def run(op):
        x = fixed(3, 4).requires_grad_()
        sums = op(x)
        return operator((sums - sums.detach()).square().sum(1), x, create_graph=create_graph)

    expected = run(lambda x: x.exp().cumsum(1).log())
    assert expected.abs().min() > 0
    assert_close(run(lambda x: x.logcumsumexp(1)), expected)


def test_ldexp_is_differentiated_by_its_exponent_alone():
    x = torch.tensor([-1.0, 2.0], dtype=torch.float64, requires_grad=True)
    assert_close(safe.derivative(torch.ldexp(torch.ones_like(x), x), x), 2**x * math.log(2))


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_first_derivative_of_a_singular_determinant_is_its_cofactors(create_graph):
    x = torch.tensor([0.0, 2, 3, 4], dtype=torch.float64, requires_grad=True)
    (slope,) = safe.grad(x.diag().det().exp(), x, create_graph=create_graph)
    assert (slope.tolist(), slope.requires_grad) == ([24, 0, 0, 0], create_graph)
    if create_graph:
        assert torch.autograd.grad(slope[0], x)[0].tolist() == [24 * 24, 12, 8, 6]


# Once a library is dropped, torch 2.11 still lists its ops, and can compile no more.
library = torch.library.Library("gradwright_faulty", "DEF")


def test_an_extension_op_without_an_autograd_formula_is_refused():
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x.detach() ** 3, "CPU")
    x = torch.ones(2, 1, requires_grad=True)

    def f(t):
        return torch.ops.gradwright_faulty.cube(t) + t

    for call in (lambda: safe.grad(f(x).sum(), x), lambda: safe.forward_laplacian(f, x)):
        with pytest.raises(RuntimeError, match="no autograd formula"):
            call()


def assigned(index, values):
    out = values.new_zeros(3)
    out[index] = values
    return out


@pytest.mark.parametrize(
    "write",
    [
        assigned,
        lambda index, values: values.new_zeros(3).index_put((index,), values),
        lambda index, values: values.new_zeros(3).scatter(0, index, values),
        lambda index, values: values.new_zeros(3).index_copy(0, index, values),
        lambda index, values: values.new_zeros(3).put(index, values),
    ],
)
def test_an_entry_that_is_written_twice_is_refused_if_it_is_used(write):
    x, index = torch.tensor([1.0, 2.0, 3.0], requires_grad=True), torch.tensor([2, 2, 0])
    with pytest.raises(RuntimeError, match="index repeats"):
        safe.grad(write(index, x).sum(), x)
    with pytest.raises(RuntimeError, match="index repeats"):
        safe.forward_laplacian(lambda t: write(index, t[0])[None], x[None])
    assert safe.grad(write(index, x)[:2].sum(), x)[0].tolist() == [0, 0, 1]
    found = safe.forward_laplacian(lambda t: write(index, t[0])[None, 0] ** 3, x[None])
    assert found[2].tolist() == [18]
    assert safe.grad(x.index_put((index,), x, accumulate=True).sum(), x)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_entries_that_are_written_once_are_told_apart_in_any_dtype(dtype):
    x, index = torch.ones(600, dtype=dtype, requires_grad=True), torch.arange(600).flip(0)
    assert safe.grad(x.index_put((index,), 2 * x).real.sum(), x)[0].eq(2).all()
    with pytest.raises(RuntimeError, match="index repeats"):
        safe.grad(x.index_put((index.clamp(max=598),), 2 * x).real.sum(), x)
