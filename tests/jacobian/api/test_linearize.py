"""`linearize` against the loop."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradwright.jacobian import linearize
from gradwright.jacobian._linalg import kernels
from tests.jacobian.reference import as_matrix, assert_near, loop_rows, per_sample


def mlp():
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 10))
    return list(model.parameters()), lambda m, t: per_sample(model(torch.randn(m, t, 12)))


def convolution():
    model = nn.Sequential(nn.Conv1d(24, 32, 3, groups=2), nn.Tanh(), nn.Conv1d(32, 2, 1))
    return list(model.parameters()), lambda m, t: per_sample(model(torch.randn(m, 24, t + 2)))


def tied_embedding():
    table = nn.Embedding(30, 20)

    def losses(m, t):
        return per_sample(table(torch.randint(30, (m, t))).tanh() @ table.weight.T / 9)

    return [table.weight], losses


def experts():
    stack = nn.Parameter(torch.randn(4, 12, 12) / 4)
    return [stack], lambda m, t: per_sample((torch.randn(m, 12) @ stack[0]).tanh() @ stack[t % 4])


def overlapping_slices():
    weight = nn.Parameter(torch.randn(60, 12) / 4)
    return [weight], lambda m, t: per_sample(torch.randn(m, 12) @ weight[t : t + 12])


def penalised():
    params, losses = mlp()
    return params, lambda m, t: losses(m, t) + (params[0].square().sum() if t < 40 else 0)


def complex_weight():
    weight = nn.Parameter(torch.randn(5, 3, dtype=torch.complex128))
    return [weight], lambda m, t: (torch.randn(m, 5).to(weight) @ weight).abs().sum(1)


FORMS = {
    mlp: "FactoredRows",
    convolution: "FactoredRows",
    tied_embedding: "FactoredRows",
    experts: "RegionRows",
    overlapping_slices: "RegionRows",
    penalised: "SharedRows",
    complex_weight: "DenseRows",
}


def real(blocks):
    return as_matrix([torch.view_as_real(b) if b.is_complex() else b for b in blocks])


@pytest.mark.parametrize("build", FORMS)
@pytest.mark.parametrize("terms", [1, 3, 40])
def test_every_form_of_rows(in_float64, build, terms):
    params, losses = build()
    first, second = losses(11, 2), losses(10, terms)
    a, b = real(loop_rows(first, params)), real(loop_rows(second, params))
    ours, theirs = linearize(first, params), linearize(second, params[::-1])
    assert type(ours._jacobian.blocks[0]).__name__ == FORMS[build]
    assert_near(ours.gramian(theirs), a @ b.T)
    assert_near(theirs.gramian(ours), b @ a.T)
    assert_near(ours.gramian(linearize(second, params, method="loop")), a @ b.T)
    assert_near(ours.gramian(), a @ a.T)
    assert_near(ours.row_norms(), a.norm(dim=1))
    assert_near(real(ours.dense()), a)
    weights, vectors = torch.randn(11), [torch.randn_like(param) for param in params]
    assert_near(real([part[None] for part in ours.vjp(weights)])[0], weights @ a)
    assert_near(ours.jvp(vectors), a @ real([vector[None] for vector in vectors])[0])


@pytest.mark.parametrize("build", [mlp, tied_embedding, convolution])
def test_small_tiles_give_the_same_scores(in_float64, build):
    params, losses = build()
    ours, theirs = linearize(losses(11, 2), params), linearize(losses(9, 1), params)
    expected = real(ours.dense()) @ real(theirs.dense()).T
    with mock.patch.object(kernels, "piece_size", return_value=30):
        assert_near(ours.gramian(theirs), expected)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_scores_form_neither_a_square_nor_the_rows():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    train, test = (linearize(per_sample(model(torch.randn(m, 64)))) for m in (4096, 8))
    with Largest() as largest:
        scores = train.gramian(test)
        assert_near(test.gramian(train), scores.T, 1e-5)
    assert largest.size <= 4096 * 128
    assert_near(scores[:, 3], train.jvp([rows[3] for rows in test.dense()]), 1e-5)


@pytest.mark.parametrize(("step", "scale"), [(1e-3, 1), (1, 1e-25)])
def test_float32_scores_survive_cancellation_and_underflow(step, scale):
    layer = nn.Linear(32, 32, bias=False)

    def differences(scale):
        x = torch.randn(12, 1, 32)
        y = layer(torch.cat([x, x + step * torch.randn_like(x)], 1)).sum(2)
        return (y[:, 0] - y[:, 1]) * scale

    first, second = differences(scale), differences(1)
    a, b = (as_matrix(loop_rows(losses, [layer.weight])) for losses in (first, second))
    assert_near(linearize(first).gramian(linearize(second)), a @ b.T, 1e-4)


def test_it_keeps_the_values_of_its_making(in_float64):
    first, second = nn.Linear(12, 12), nn.Linear(12, 12)
    params, x = [*first.parameters(), *second.parameters()], torch.randn(12, 12)
    losses = per_sample(first(x)) + per_sample(second(first.weight))
    expected, made = as_matrix(loop_rows(losses, params)), linearize(losses, params)
    losses.sum().backward()
    torch.optim.SGD(params, lr=1).step()
    for tensor in (x, *made.dense(), *made.vjp(torch.ones(12))):
        tensor.data.zero_()
    assert_near(as_matrix(made.dense()), expected)
    assert_near(made.gramian(), expected @ expected.T)
    first.float()
    with pytest.raises(RuntimeError, match=r"Input 0 was .*float64"):
        made.row_norms()


def test_products_are_differentiable_by_their_arguments(in_float64):
    params, losses = mlp()
    made = linearize(losses(3, 1), params[:2])
    weights, vectors = torch.randn(3, requires_grad=True), [p.detach().clone() for p in params[:2]]
    assert torch.autograd.gradcheck(lambda w: tuple(made.vjp(w)), weights, fast_mode=True)
    assert torch.autograd.gradgradcheck(
        lambda *v: made.jvp(v).square(), [v.requires_grad_() for v in vectors], fast_mode=True
    )


def test_a_parameter_that_one_graph_lacks_has_zeros_there(in_float64):
    trunk, head, x = nn.Linear(4, 4), nn.Linear(4, 2), torch.randn(5, 4)
    deep, shallow = per_sample(head(trunk(x))), per_sample(trunk(x))
    a, b = (as_matrix(loop_rows(losses, [*trunk.parameters()])) for losses in (deep, shallow))
    assert_near(linearize(deep).gramian(linearize(shallow)), a @ b.T)
    for other in (linearize(shallow, trunk), linearize(per_sample(nn.Linear(4, 4)(x)))):
        with pytest.raises(ValueError, match="the same inputs"):
            linearize(deep).gramian(other)


def test_an_empty_batch_and_bfloat16():
    model = nn.Linear(8, 8).bfloat16()
    none, some = (linearize(model(torch.randn(m, 8).bfloat16()).sum(1), model) for m in (0, 9))
    assert none.gramian(some).shape == (0, 9)
    assert some.gramian(none).shape == (9, 0)
    assert not any(part.any() for part in none.vjp([]))
    assert some.vjp([1] * 9)[0].dtype == torch.bfloat16
    assert some.jvp(model).dtype == some.row_norms().dtype == torch.float32


def test_bad_arguments_are_named():
    model = nn.Linear(3, 1)
    made = linearize(model(torch.randn(4, 3)), model)
    with pytest.raises(TypeError, match="`other` must be a result of `linearize`"):
        made.gramian(torch.ones(4, 4))
    with pytest.raises(ValueError, match="each of the 4 rows"):
        made.vjp(torch.ones(3))
    with pytest.raises(ValueError, match="each of the 2 in"):
        made.jvp(model.weight)
    with pytest.raises(ValueError, match=r"`vectors\[0\]` must be like"):
        made.jvp([model.weight.T, model.bias])


def test_vectors_with_names_are_matched_by_name():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    losses = model(torch.randn(4, 3, dtype=torch.float64)).square().sum(1)
    vectors = {name: torch.randn_like(param) for name, param in model.named_parameters()}
    flat = torch.cat([vector.flatten() for vector in vectors.values()])
    expected = as_matrix(loop_rows(losses, list(model.parameters()))) @ flat
    swapped = {name: vectors[name] for name in ("2.weight", "2.bias", "0.weight", "0.bias")}
    assert_near(linearize(losses, model).jvp(swapped), expected)
    with pytest.raises(ValueError, match="the inputs have no names"):
        linearize(losses).jvp(vectors)


def test_weights_in_a_list_keep_their_history():
    param, scale = (nn.Parameter(torch.tensor(x)) for x in ([1.0, 2.0], 3.0))
    (product,) = linearize(param.square()).vjp(scale**power for power in (1, 2))
    assert torch.autograd.grad(product.sum(), scale)[0] == 2 + 4 * 6
