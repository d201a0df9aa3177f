"""Checkpoints, precision, `retain_grad`, errors, memory and the life of the graph."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian._linalg import memory, outer
from gradwright.jacobian.aggregation import Mean, UPGrad
from tests.jacobian.reference import (
    FAST,
    as_matrix,
    assert_exact,
    assert_near,
    counting_passes,
    loop_rows,
    per_sample,
)


@pytest.fixture
def model(in_float64):
    return nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Dropout(0.2), nn.Linear(6, 6))


def test_checkpointing_is_exact_and_recomputes_once_for_all_sites(model, finish):
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    losses = finish(per_sample(checkpoint(model, torch.randn(12, 3), use_reentrant=False)))
    jacobian.gramian(losses)
    assert len(calls) <= 4  # forward, up to two passes, and reading the sites
    assert assert_exact(losses, model.parameters()) <= FAST


def test_reentrant_checkpointing_is_refused_by_name(model):
    out = checkpoint(model, torch.randn(4, 3, requires_grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        jacobian.jac(per_sample(out), list(model.parameters()))


def test_offloaded_activations(model):
    with torch.autograd.graph.save_on_cpu():
        losses = per_sample(model(torch.randn(4, 3)))
    assert assert_exact(losses, model.parameters()) <= FAST


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        slope = ctx.saved_tensors[0].detach().cos().cpu().numpy()
        return cotangent.new_tensor(cotangent.cpu().numpy() * slope)


@pytest.mark.parametrize("mix", [False, True])
def test_a_function_that_calls_numpy(model, mix):
    out = NumpySine.apply(model(torch.randn(12, 3)))
    paths = assert_exact(per_sample(out - out.mean(0) if mix else out), model.parameters())
    assert paths == {"dense"} if mix else paths <= FAST


@pytest.mark.parametrize("m", [3, 12])
@pytest.mark.real_device
def test_a_users_exception_comes_through_even_if_raised_once(model, m):
    faults = [KeyError("mine")]

    def hook(gradient):
        if faults:
            raise faults.pop()

    out = model(torch.randn(m, 3))
    out.register_hook(hook)
    losses = per_sample(out.cumsum(0))
    with pytest.raises(KeyError, match="mine"):
        jacobian.backward(losses)
    assert not any(hasattr(p, "jac") for p in model.parameters())
    assert_exact(losses, model.parameters())


@pytest.mark.parametrize("step", [1e-1, 1e-2, 1e-3])
def test_terms_that_cancel_cost_no_more_digits_than_in_the_loop(step):
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16, bias=False))
    x, shift = torch.randn(6, 16), step * torch.randn(16)
    losses = ((model(x + shift) - 2 * model(x) + model(x - shift)) / step**2).sum(1)
    rows = as_matrix(loop_rows(losses, list(model.parameters())))
    rounding = torch.finfo(torch.float32).eps / step**2  # of a second difference itself
    assert_near(jacobian.gramian(losses), rows @ rows.T, rounding)
    assert_near(jacobian.row_norms(losses), rows.norm(dim=1), rounding)


def test_cancelling_terms_of_an_embedding_tied_to_its_head(in_float64):
    weight, tokens = nn.Parameter(torch.randn(40, 30) / 5), torch.randint(40, (4, 1))
    hidden = nn.functional.embedding(tokens.expand(4, 2), weight) + 1e-4 * torch.randn(4, 2, 30)
    losses = (hidden @ weight.T).sin().sum(2).diff()[:, 0]
    assert assert_exact(losses, [weight]) == {"factors"}


@pytest.mark.parametrize("p", [1, 2])
def test_cdist_whose_backward_vmap_gets_wrong(in_float64, p):
    prototypes = nn.Parameter(torch.randn(5, 3))
    assert_exact(per_sample(torch.cdist(torch.randn(12, 3), prototypes, p=p)), [prototypes])


def test_a_batched_pass_that_is_silently_wrong_is_caught(model):
    out = model(torch.randn(12, 3))
    out.register_hook(lambda g: 2 * g if torch._C._functorch.is_batchedtensor(g) else g)
    assert_exact(per_sample(out.cumsum(0)), model.parameters())


def test_finite_float16_rows_whose_sum_overflows():
    weight = nn.Parameter(torch.ones(1).half())
    jacobian.aggregate_backward(2048 * nn.functional.pad(weight, (0, 63)).cumsum(0), Mean())
    assert weight.grad.item() == 2048


def test_inference_mode_is_named(model):
    losses = per_sample(model(torch.randn(4, 3)))
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference_mode"):
        jacobian.gramian(losses)


@pytest.mark.parametrize("m", [3, 16])
def test_float32_products_of_long_rows_keep_their_digits(m):
    rows = torch.rand(m, 2**22 // (1 + m // 8))
    weight = nn.Parameter(torch.zeros(rows.shape[1]))
    assert_near(jacobian.gramian(rows @ weight), rows.double() @ rows.double().T, 2e-6)
    assert_near(jacobian.row_norms(rows @ weight), rows.double().norm(dim=1), 2e-6)


@pytest.mark.parametrize("age", ["young", "old"])
@pytest.mark.parametrize("mix", [False, True])
def test_retained_grads_stay_as_they_were(model, finish, age, mix):
    jacobian.gramian(per_sample(model(torch.randn(2, 3))))
    hidden = model[:2](torch.randn(12, 3))
    out = model[2:](hidden)
    hidden.retain_grad()
    out.retain_grad()
    out.grad = marker = torch.ones_like(out)
    if age == "old":
        gc.collect()
    losses = finish(per_sample(out.cumsum(0) if mix else out))
    actual = jacobian.jac(
        losses, list(model.parameters()), retain_graph=True, parallel_chunk_size=4
    )
    assert hidden.grad is None
    assert out.grad is marker
    assert (marker == 1).all()
    assert_near(as_matrix(actual), as_matrix(loop_rows(losses, list(model.parameters()))))


def test_a_non_leaf_input_gets_its_gradient_once(model):
    hidden = model(torch.randn(4, 3))
    hidden.retain_grad()
    jacobian.aggregate_backward(hidden.square().sum(1), Mean(), inputs=[hidden, model[0].bias])
    assert_near(hidden.grad, hidden.detach() / 2)


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize(
    "call",
    [jacobian.backward, lambda losses, **kw: jacobian.aggregate_backward(losses, Mean(), **kw)],
)
@pytest.mark.real_device
def test_the_graph_is_freed_unless_retained(model, call, method):
    hidden = model(torch.randn(4, 3))
    losses, storage = hidden.square().sum(1), weakref.ref(hidden.untyped_storage())
    del hidden
    call(losses, retain_graph=True, method=method)
    assert storage() is not None
    call(losses, method=method)
    assert storage() is None
    for again in (call, lambda losses: losses.sum().backward()):
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            again(losses)


def test_an_activation_changed_in_place_gives_torchs_error(model):
    x = torch.randn(4, 3)
    losses = per_sample(model(x))
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        jacobian.gramian(losses)


def test_a_step_leaves_no_tensor_to_the_cycle_collector(model, finish):
    gc.disable()
    try:
        x = torch.randn(4, 3)
        storage = weakref.ref(x.untyped_storage())
        jacobian.gramian(finish(per_sample(model(x))))
        del x
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_very_deep_graph_can_be_freed():
    program = """
import torch
from gradwright.jacobian import jac
x = y = torch.zeros(2, requires_grad=True)
for _ in range(100_000):
    y = y.sin()
assert torch.equal(jac(y, x)[0], torch.eye(2))
del y
print("freed")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "freed\n"


def test_threads_share_a_model_and_its_graphs():
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)).double()
    graphs = [per_sample(model(torch.randn(5, 3).double())) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(jacobian.gramian, graphs * 25))
    for losses, result in zip(graphs * 25, results, strict=True):
        rows = as_matrix(loop_rows(losses, list(model.parameters())))
        assert_near(result, rows @ rows.T)


@pytest.mark.parametrize("cast", ["autocast", "weights"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.real_device
def test_half_precision_stays_fast_and_accumulates_in_float32(cast, half, finish, device):
    model = nn.Sequential(nn.Linear(20, 30), nn.LayerNorm(30), nn.Tanh(), nn.Linear(30, 4))
    x = torch.randn(10, 20, device=device)
    model.to(device)
    if cast == "weights":
        model, x = model.to(half), x.to(half)
    with torch.autocast(device.type, half, enabled=cast == "autocast"):
        losses = finish(64 * per_sample(model(x).float()))
        gramian = jacobian.gramian(losses)
    assert gramian.dtype == torch.float32
    assert gramian.max() > torch.finfo(torch.float16).max
    assert assert_exact(losses, model.parameters(), 2 * torch.finfo(half).eps) <= FAST


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e19, 1e30])
def test_the_update_scales_with_the_losses(scale, finish):
    layer, x = nn.Linear(8, 8), torch.randn(6, 8)
    updates = []
    for factor in (1, scale):
        layer.zero_grad()
        jacobian.aggregate_backward(finish(factor * per_sample(layer(x))), UPGrad())
        updates.append(layer.weight.grad.double() / factor)
    assert_near(*updates, tolerance=1e-4)


@pytest.mark.parametrize("m", [4, 12])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_non_finite_loss_gives_a_non_finite_grad_in_few_passes(m, fault, finish):
    layer, factors, passes = nn.Linear(3, 3), torch.ones(m), []
    factors[1] = fault
    out = layer(torch.randn(m, 3))
    out.register_hook(lambda g: passes.append(1))
    jacobian.aggregate_backward(finish(factors * per_sample(out)), UPGrad())
    assert not layer.weight.grad.isfinite().any()
    assert len(passes) <= 8


def test_complex_parameters_count_as_pairs_of_reals(in_float64):
    weight = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128))
    losses = (torch.randn(4, 3, dtype=torch.complex128) @ weight).abs().sum(1)
    (rows,) = loop_rows(losses, [weight])
    real = as_matrix([torch.view_as_real(rows.resolve_conj())])
    assert_near(jacobian.gramian(losses), real @ real.T)
    for aggregator in (Mean(), lambda matrix: matrix.mean(0)):
        weight.grad = None
        jacobian.aggregate_backward(losses, aggregator, retain_graph=True)
        assert_near(weight.grad, rows.mean(0))


def test_a_jacobian_that_cannot_fit_is_refused_before_any_pass(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**27)
    layer, passes = nn.Linear(1024, 512, bias=False), []
    out = layer(torch.randn(512, 1024))
    out.register_hook(lambda g: passes.append(1))
    losses = per_sample(out)
    for call in (jacobian.backward, lambda y: jacobian.aggregate_backward(y, lambda J: J[0])):
        with pytest.raises(torch.OutOfMemoryError, match=r"512 rows and needs \d\.0 GiB.*without"):
            call(losses)
    assert not passes
    assert jacobian.gramian(losses).shape == (512, 512)
    with pytest.raises(torch.OutOfMemoryError, match="explain"):
        jacobian.gramian(per_sample(out.cumsum(0)))


def test_a_gramian_that_cannot_fit_is_refused_before_any_pass(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**27)
    losses = nn.Linear(2, 1)(torch.randn(2**14, 2))
    with counting_passes() as passes:
        for call in (jacobian.gramian, lambda y: jacobian.aggregate_backward(y, UPGrad())):
            with pytest.raises(torch.OutOfMemoryError, match=r"Gramian of 16,384.*row_norms"):
                call(losses)
    assert not passes
    assert jacobian.aggregate_backward(losses, Mean()).shape == (2**14,)


def test_a_large_gramian_is_added_up_in_strips():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 9)).double()
    model[3].weight = model[0].weight
    each = per_sample(model(torch.randint(9, (1100,))))
    losses = each + each.mean()
    rows = as_matrix(jacobian.jac(losses, list(model.parameters()), retain_graph=True))
    gramian = jacobian.gramian(losses, model.parameters())
    assert torch.equal(gramian, gramian.T)
    assert_near(gramian, rows @ rows.T)


@pytest.mark.parametrize("scale", [1e-17, 1e-22, 1e-30])
def test_a_faint_row_among_ordinary_ones_keeps_its_digits(scale, finish):
    layer = nn.Linear(8, 8)
    losses = finish(torch.tensor([1, scale, 0, 1]) * per_sample(layer(torch.randn(4, 8))))
    expected = as_matrix(loop_rows(losses, list(layer.parameters()))).norm(dim=1).float()
    torch.testing.assert_close(jacobian.row_norms(losses), expected, atol=0, rtol=1e-5)


def test_reduced_precision_products_do_not_reach_the_gramian(device):
    model = nn.Sequential(nn.Conv1d(64, 64, 1, groups=16), nn.Flatten(), nn.Linear(64 * 8, 256))
    x, weights = torch.randn(32, 64, 8, device=device), torch.randn(32, 256, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        hidden = model.to(device)[0](x)
        outputs = {model[0].weight: hidden.square(), model[2].weight: model[1:](hidden) * weights}
        cases = [(y.flatten(1).sum(1), [weight]) for weight, y in outputs.items()]
        expected = [as_matrix(loop_rows(*case)) for case in cases]
    torch.set_float32_matmul_precision("medium")
    try:
        for case, rows in zip(cases, expected, strict=True):
            assert_near(jacobian.gramian(*case), rows @ rows.T, 1e-5)
            case[1][0].grad = None
            jacobian.aggregate_backward(case[0], Mean(), inputs=case[1], retain_graph=True)
            assert_near(case[1][0].grad.flatten(), rows.mean(0), 1e-5)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_many_small_layers_are_worked_on_together(in_float64):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
    losses = per_sample(model(torch.randn(4, 16)))
    with mock.patch.object(outer, "combine", wraps=outer.combine) as combine:
        assert assert_exact(losses, model.parameters()) == {"factors", "rows"}
    assert combine.call_count == 1
    assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters()}) == 12


@pytest.mark.skipif(sys.platform == "win32", reason="free memory is not read on Windows")
def test_free_memory_is_known():
    assert 2**20 < memory.free_bytes(torch.device("cpu")) < 2**50
