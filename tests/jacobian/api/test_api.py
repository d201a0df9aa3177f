"""The public functions: their results beside TorchJD's, their defaults and their errors."""

import copy

import pytest
import torch
from torch import nn
from torchjd import aggregation as peer_aggregation
from torchjd import autojac as peer

from gradwright import jacobian
from gradwright.jacobian.aggregation import Mean, Sum, UPGrad
from tests.jacobian.reference import as_matrix, assert_near, flat_grads, loop_rows, per_sample


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()


@pytest.fixture
def losses(model):
    return per_sample(model(torch.randn(4, 3).double()))


@pytest.mark.parametrize("chunk", [None, 1, 3])
@pytest.mark.parametrize("rows", [None, 2, 11])
def test_jac_agrees_with_torchjd(model, rows, chunk):
    x = leaf(4, 3).double()
    outputs, inputs = [model(x), model(x).sum().sin()], [x, *model.parameters(), x]
    seeds = rows and [torch.randn(rows, *output.shape).double() for output in outputs]
    expected = peer.jac(outputs, inputs, jac_outputs=seeds, retain_graph=True)
    actual = jacobian.jac(outputs, inputs, jac_outputs=seeds, parallel_chunk_size=chunk)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("optimize", [False, True])
def test_backward_then_jac_to_grad_agrees_with_torchjd(model, optimize):
    x, results = torch.randn(6, 3).double(), []
    for library, aggregator in ((jacobian, UPGrad()), (peer, peer_aggregation.UPGrad())):
        twin = copy.deepcopy(model)
        library.backward(per_sample(twin(x)))
        weights = library.jac_to_grad(
            twin.parameters(), aggregator, optimize_gramian_computation=optimize
        )
        assert not any(hasattr(p, "jac") for p in twin.parameters())
        results.append((weights, flat_grads(twin.parameters())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("scalar", [False, True])
def test_mtl_backward_agrees_with_torchjd(model, explicit, scalar):
    x, results = torch.randn(6, 3).double(), []
    parts = nn.ModuleList([model, nn.Linear(2, 1), nn.Linear(2, 1), nn.Linear(2, 2)]).double()
    seeds = None if scalar else [torch.randn(6, 1).double() for _ in range(2)]
    for library in (jacobian, peer):
        trunk, *heads, neck = twin = copy.deepcopy(parts)
        features = trunk(x)
        outputs = [head(neck(features)).square() for head in heads]
        given = {
            "tasks_params": [[*head.parameters(), *neck.parameters()] for head in heads],
            "shared_params": trunk.parameters(),
        }
        library.mtl_backward(
            [output.sum() if scalar else output for output in outputs],
            features,
            grad_tensors=seeds,
            **(given if explicit else {}),
        )
        assert all(p.grad is None for p in trunk.parameters())
        results.append(([p.jac for p in trunk.parameters()], flat_grads(twin[1:].parameters())))
    torch.testing.assert_close(*results)


def test_mtl_backward_applies_a_hook_on_the_features_once(model):
    features = model(torch.randn(4, 3).double())
    features.register_hook(lambda g: 2 * g)
    tasks = [features.sum(), features.square().sum()]
    expected = loop_rows(tasks, list(model.parameters()))
    jacobian.mtl_backward(tasks, features)
    assert_near(as_matrix([p.jac for p in model.parameters()]), as_matrix(expected))


def test_default_inputs_are_all_leaves_for_backward_and_parameters_for_the_rest(model):
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    losses = per_sample(model(x))
    rows = as_matrix(loop_rows(losses, list(model.parameters())))
    assert_near(jacobian.gramian(losses), rows @ rows.T)
    jacobian.aggregate_backward(losses, Sum(), retain_graph=True)
    assert x.grad is not None
    assert_near(flat_grads(model.parameters()), rows.sum(0))
    jacobian.backward(losses)
    assert x.jac.shape == (4, 4, 3)
    with pytest.raises(ValueError, match="Parameter leaves"):
        jacobian.gramian(x.sum(1))


def test_frozen_inputs_are_skipped_and_unused_ones_get_zeros(model):
    frozen, unused = model[0].weight.requires_grad_(False), nn.Parameter(torch.ones(2).double())
    losses, inputs = per_sample(model(torch.randn(4, 3).double())), [*model.parameters(), unused]
    assert [r.path for r in jacobian.explain(losses, inputs)][::4] == ["frozen", "unused"]
    jacobian.backward(losses, inputs=iter(inputs))
    assert not hasattr(frozen, "jac")
    assert torch.equal(unused.jac, torch.zeros(4, 2).double())
    jacobian.jac_to_grad(iter(inputs), UPGrad())
    assert frozen.grad is None
    assert not unused.grad.any()


def test_explain_prints_a_table_with_names(model, losses):
    header, first, *others, _ = str(jacobian.explain(losses, model)).splitlines()
    assert header.split() == ["input", "shape", "path", "why"]
    assert first.split()[:4] == ["0.weight", "[5,", "3]", "factors"]
    assert first.endswith("used in matmul; proved that samples stay apart")
    assert len(others) == 3


@pytest.mark.parametrize(
    "function",
    [lambda a, b: a + b, lambda a, b: a.sum() + b.sum(), lambda a, b: torch.ones(4, 1) + a + b],
    ids=["aliased", "expanded", "one cotangent at two sites"],
)
def test_backward_twice_doubles_each_jac(function):
    a, b = leaf(3), leaf(3)
    out = function(a, b)
    out = out.sum(1) if out.ndim == 2 else out
    expected = loop_rows(out, [a, b])
    jacobian.backward(out, retain_graph=True)
    jacobian.backward(out, inputs=[a], retain_graph=True)
    torch.testing.assert_close([a.jac, b.jac], [2 * expected[0], expected[1]])
    jacobian.backward(out)
    torch.testing.assert_close([a.jac, b.jac], [3 * expected[0], 2 * expected[1]])


def test_empty_and_scalar_tensors():
    scalar, empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.empty(0, 3))
    losses = scalar * torch.arange(3.0) + (torch.empty(3, 0) @ empty).sum(1)
    rows = jacobian.jac([losses, losses[:0]], [scalar, empty], retain_graph=True)
    torch.testing.assert_close(rows, (torch.arange(3.0), torch.empty(3, 0, 3)))
    assert jacobian.jac(losses[:0], scalar, retain_graph=True)[0].shape == (0,)
    assert jacobian.gramian(losses[:0]).shape == (0, 0)
    assert jacobian.jac(losses, []) == ()
    jacobian.aggregate_backward(losses, UPGrad())
    torch.testing.assert_close([scalar.grad, empty.grad], [torch.tensor(1.0), torch.empty(0, 3)])


def test_a_leaf_as_the_output():
    x = leaf(3)
    assert torch.equal(jacobian.jac(x, x)[0], torch.eye(3))


def test_any_function_aggregates_and_sees_the_unscaled_jacobian(model, losses):
    rows, seen = as_matrix(loop_rows(losses, list(model.parameters()))), []

    def first_row(matrix):
        seen.append(matrix.clone())
        return matrix[0]

    inputs = list(model.parameters())
    assert jacobian.aggregate_backward(8 * losses, first_row, inputs=inputs, loss_scale=8) is None
    assert_near(seen[0], rows)
    assert_near(flat_grads(inputs), 8 * rows[0])


def test_hooks_on_an_aggregator_see_the_jacobian(model, losses):
    aggregator, seen = Mean(), []
    aggregator.register_forward_hook(lambda module, args, out: seen.append(args[0].shape))
    assert jacobian.aggregate_backward(losses, aggregator).tolist() == [0.25] * 4
    assert seen == [(4, 32)]


@pytest.mark.parametrize(
    ("accumulate", "field", "shape"),
    [(jacobian.accumulate_jacs, "jac", (2, 3)), (jacobian.accumulate_grads, "grad", (3,))],
)
class TestAccumulate:
    def test_takes_the_tensor_itself_and_then_adds_in_place(self, accumulate, field, shape):
        param, value = leaf(3), torch.ones(shape)
        accumulate(iter([param]), iter([value]))
        accumulate([param], [torch.ones(shape)])
        assert getattr(param, field) is value
        assert (value == 2).all()

    def test_keeps_the_history_of_what_it_is_given(self, accumulate, field, shape):
        param, source = leaf(3), leaf(*shape)
        accumulate([param], [source])
        accumulate([param], [2 * source])
        assert (torch.autograd.grad(getattr(param, field).sum(), source)[0] == 3).all()

    @pytest.mark.parametrize("expanded", [False, True])
    def test_shared_memory_is_not_added_to_twice(self, accumulate, field, shape, expanded):
        params = [leaf(3), leaf(3)]
        value = torch.ones(()).expand(shape) if expanded else torch.ones(shape)
        for _ in range(3):
            accumulate(params, [value, value])
        assert all((getattr(param, field) == 3).all() for param in params)
        assert (value == 1).all()

    @pytest.mark.parametrize("fault", ["length", "frozen", "non-leaf", "shape"])
    def test_a_fault_in_the_last_entry_writes_nothing(self, accumulate, field, shape, fault):
        last = {"frozen": torch.ones(3), "non-leaf": 2 * leaf(3), "shape": leaf(4)}
        params = [leaf(3), leaf(3), last.get(fault, leaf(3))]
        with pytest.raises(RuntimeError if fault == "shape" else ValueError, match="params"):
            accumulate(params, [torch.ones(shape)] * (2 if fault == "length" else 3))
        assert all(getattr(param, field, None) is None for param in params[:2])


def test_another_number_of_rows_writes_nothing():
    a, b = leaf(3), leaf(3)
    b.jac = torch.zeros(1, 3)
    with pytest.raises(RuntimeError, match=r"params\[1\].*\(1, 3\).*\(2, 3\)"):
        jacobian.accumulate_jacs([a, b], [torch.ones(2, 3)] * 2)
    with pytest.raises(RuntimeError, match=r"inputs\[1\]"):
        jacobian.backward(a * b, inputs=[a, b])
    assert not hasattr(a, "jac")
    assert not b.jac.any()


def test_a_gradient_of_another_dtype_writes_nothing():
    a, b = leaf(3), leaf(3)
    with pytest.raises(RuntimeError, match=r"gradients\[1\].*float32.*float64"):
        jacobian.accumulate_grads([a, b], [torch.ones(3), torch.ones(3).double()])
    assert a.grad is None


BAD_CALLS = [
    (lambda y, p: jacobian.backward([]), ValueError, "`tensors` must hold"),
    (lambda y, p: jacobian.backward([y, y]), ValueError, "each tensor once"),
    (lambda y, p: jacobian.backward([y, 1.0]), TypeError, r"`tensors\[1\]` must be a tensor"),
    (lambda y, p: jacobian.backward(y.detach()), RuntimeError, "must require grad"),
    (lambda y, p: jacobian.backward(y * 1j), ValueError, "must be real"),
    (lambda y, p: jacobian.backward(y, inputs=[*p, y]), ValueError, "retain_grad"),
    (lambda y, p: jacobian.backward(y, parallel_chunk_size=0), ValueError, "positive integer"),
    (lambda y, p: jacobian.backward(y, method="fast"), ValueError, "`method`"),
    (lambda y, p: jacobian.backward(y, jac_tensors=torch.ones(4)), ValueError, r"\(m, 4\)"),
    (lambda y, p: jacobian.backward(y, jac_tensors=[]), ValueError, "same length"),
    (lambda y, p: jacobian.jac(y, torch.ones(2)), RuntimeError, r"`inputs\[0\]` must require"),
    (lambda y, p: jacobian.gramian(y, iter([])), ValueError, "only once"),
    (lambda y, p: jacobian.gramian(y, 3), TypeError, "`inputs` must be a tensor or"),
    (lambda y, p: jacobian.aggregate_backward(y, UPGrad), TypeError, "an instance"),
    (lambda y, p: jacobian.aggregate_backward(y, lambda J: J), ValueError, r"shape \(32,\)"),
    (lambda y, p: jacobian.aggregate_backward(y[:0], UPGrad()), ValueError, "one objective"),
    (lambda y, p: jacobian.aggregate_backward(y, Mean(), loss_scale=0), ValueError, "loss_scale"),
    (lambda y, p: jacobian.aggregate_backward(y, Mean(), rows="shared"), ValueError, "`group`"),
    (lambda y, p: jacobian.jac_to_grad(p, Mean()), ValueError, "must have a .jac"),
    (lambda y, p: jacobian.jac_to_grad([], Mean()), ValueError, "is empty"),
    (lambda y, p: jacobian.mtl_backward([y], y), ValueError, "must be a scalar"),
    (lambda y, p: jacobian.mtl_backward([y[0]], y, tasks_params=[p]), ValueError, "in common"),
    (lambda y, p: jacobian.mtl_backward([y[0]], y, tasks_params=[]), ValueError, "one entry"),
    (lambda y, p: jacobian.mtl_backward([y[0]], 2 * y), ValueError, "depend on none"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_input_is_named_and_leaves_all_as_it_was(model, losses, call, error, message):
    params = list(model.parameters())
    with pytest.raises(error, match=message):
        call(losses, params)
    assert all(p.grad is None and not hasattr(p, "jac") for p in params)
    losses.sum().backward()


def test_jac_to_grad_keeps_the_jacs_if_the_aggregator_fails_or_on_request(model, losses):
    jacobian.backward(losses)
    before = [p.jac.clone() for p in model.parameters()]
    with pytest.raises(ZeroDivisionError):
        jacobian.jac_to_grad(model.parameters(), lambda matrix: 1 / 0, loss_scale=2)
    jacobian.jac_to_grad(model.parameters(), Sum(), retain_jac=True)
    jacobian.jac_to_grad(model.parameters(), Sum(), retain_jac=True)
    torch.testing.assert_close([p.jac for p in model.parameters()], before)
    assert_near(flat_grads(model.parameters()), 2 * as_matrix(before).sum(0))
