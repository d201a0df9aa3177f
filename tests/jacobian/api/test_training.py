"""Jacobian descent inside the usual training loops."""

import copy

import pytest
import torch
import torch._functorch.config
from torch import nn

from gradwright import jacobian
from gradwright.jacobian import (
    Conflicts,
    aggregate_backward,
    aggregation,
    jac_to_grad,
)
from gradwright.jacobian._shared import torch_private
from gradwright.jacobian.aggregation import Mean, UPGrad
from tests.jacobian.reference import as_matrix, assert_near, flat_grads, loop_rows

halves = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
kinds = pytest.mark.parametrize("per", ["task", "sample"])


def network():
    return nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))


def batch(device="cpu"):
    return torch.randn(12, 4, device=device), torch.randn(12, 3, device=device)


def losses_of(model, x, y, per="task"):
    return (model(x) - y).square().mean(0 if per == "task" else 1)


def exact_jacobian(model, x, y, per="task"):
    precise = copy.deepcopy(model).double()
    losses = losses_of(precise, x.double(), y.double(), per)
    return as_matrix(loop_rows(losses, list(precise.parameters())))


def values(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def by_aggregate_backward(losses, params, aggregator, **options):
    return aggregate_backward(losses, aggregator, inputs=params, **options)


def by_jac_to_grad(losses, params, aggregator, **options):
    jacobian.backward(losses, inputs=params)
    return jac_to_grad(params, aggregator, **options)


@pytest.fixture(params=[by_aggregate_backward, by_jac_to_grad])
def fill_grads(request):
    return request.param


@halves
@kinds
@pytest.mark.parametrize("inside", [False, True], ids=["after_autocast", "inside_autocast"])
def test_scaled_training_follows_the_float64_update(device, half, per, inside, fill_grads):
    model = network().to(device)
    params = list(model.parameters())
    optimizer, scaler = torch.optim.SGD(params, 0.05), torch.amp.GradScaler(device.type, 256.0)
    for _ in range(3):
        x, y = batch(device)
        before, expected = values(model), UPGrad()(exact_jacobian(model, x, y, per))
        optimizer.zero_grad()
        with torch.autocast(device.type, half):
            losses = losses_of(model, x, y, per)
        with torch.autocast(device.type, half, enabled=inside):
            fill_grads(scaler.scale(losses), params, UPGrad(), loss_scale=scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        assert_near((before - values(model)) / 0.05, expected, 8 * torch.finfo(half).eps)


def squashed(matrix):
    return matrix.tanh().sum(0)


@pytest.mark.parametrize(
    "make",
    [
        UPGrad,
        lambda: aggregation.ClippedMean(0.1),
        lambda: aggregation.NashMTL(3),
        lambda: aggregation.FairGrad(2.0),
        lambda: aggregation.TrimmedMean(1),
        lambda: squashed,
    ],
    ids=["UPGrad", "ClippedMean", "NashMTL", "FairGrad", "TrimmedMean", "function"],
)
@pytest.mark.parametrize("scale", [2.0**-20, 3.0, 2.0**40])
def test_the_unscaled_update_does_not_depend_on_the_loss_scale(make, scale, fill_grads):
    model, (x, y) = network(), batch()
    params = list(model.parameters())
    fill_grads(scale * losses_of(model, x, y), params, make(), loss_scale=scale)
    assert_near(flat_grads(params) / scale, make()(exact_jacobian(model, x, y)), 1e-5)


@kinds
@pytest.mark.parametrize("name", ["Mean", "UPGrad", "GradVac", "GradDrop"])
@pytest.mark.real_device
def test_an_overflow_skips_the_step_and_spares_the_aggregator(device, per, name, fill_grads):
    model, aggregator = network().to(device), getattr(aggregation, name)()
    params = list(model.parameters())
    optimizer, scaler = torch.optim.SGD(params, 0.05), torch.amp.GradScaler(device.type, 64.0)
    for overflow in (False, True, False):
        before, state = values(model), copy.deepcopy(aggregator.state_dict())
        x, y = batch(device)
        y[5, 1] += 1e6 * overflow
        with torch.autocast(device.type, torch.float16):
            losses = losses_of(model, x, y, per)
        optimizer.zero_grad()
        fill_grads(scaler.scale(losses), params, aggregator, loss_scale=scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(values(model), before) == overflow
        if overflow:
            torch.testing.assert_close(aggregator.state_dict(), state, rtol=0, atol=0)
    assert scaler.get_scale() == 32
    assert values(model).isfinite().all()


@halves
def test_mtl_backward_leaves_heads_and_trunk_equally_scaled(device, half):
    model, (x, y) = network().to(device), batch(device)
    trunk, matrix = list(model[:3].parameters()), exact_jacobian(model, x, y)
    width = sum(param.numel() for param in trunk)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(device.type, 64.0)
    with torch.autocast(device.type, half):
        features = model[:3](x)
        losses = list(losses_of(model[3], features, y))
    jacobian.mtl_backward(scaler.scale(losses), features)
    jac_to_grad(trunk, squashed, loss_scale=scaler.get_scale())
    scaler.unscale_(optimizer)
    expected = torch.cat([squashed(matrix[:, :width]), matrix[:, width:].sum(0)])
    assert_near(flat_grads(model.parameters()), expected, 8 * torch.finfo(half).eps)


def test_accumulated_jacobians_give_the_update_of_the_whole_batch(device):
    model, (x, y) = network().to(device), batch(device)
    for part in zip(x.chunk(3), y.chunk(3), strict=True):
        jacobian.backward(losses_of(model, *part) / 3)
    jac_to_grad(model.parameters(), UPGrad())
    assert_near(flat_grads(model.parameters()), UPGrad()(exact_jacobian(model, x, y)), 1e-5)


def test_aggregates_add_up_in_grad_beside_an_ordinary_backward(device):
    model, (x, y) = network().to(device), batch(device)
    expected = 2 * values(model).double()
    sum(param.square().sum() for param in model.parameters()).backward()
    for part in zip(x.chunk(3), y.chunk(3), strict=True):
        expected += UPGrad()(exact_jacobian(model, *part))
        aggregate_backward(losses_of(model, *part), UPGrad())
    assert_near(flat_grads(model.parameters()), expected, 1e-5)


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    torch.compiler.reset()
    # A cached backward pass donates its buffers or not as the test that compiled it did.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield lambda model: torch.compile(model, backend=request.param)
    torch.compiler.reset()


@kinds
def test_a_compiled_model_trains_with_no_flag_set(compiled, per, fill_grads):
    model = network()
    params, fast = list(model.parameters()), compiled(model)
    optimizer = torch.optim.SGD(params, 0.05)
    for _ in range(3):
        x, y = batch()
        optimizer.zero_grad()
        fill_grads(losses_of(fast, x, y, per), params, UPGrad())
        assert_near(flat_grads(params), UPGrad()(exact_jacobian(model, x, y, per)), 1e-4)
        optimizer.step()


@kinds
def test_a_compiled_model_takes_batches_of_any_size(compiled, per, fill_grads):
    model, (x, y) = network(), batch()
    params, fast = list(model.parameters()), compiled(model)
    for size in (12, 7, 5):
        model.zero_grad()
        fill_grads(losses_of(fast, x[:size], y[:size], per), params, UPGrad())
        expected = UPGrad()(exact_jacobian(model, x[:size], y[:size], per))
        assert_near(flat_grads(params), expected, 1e-4)


@pytest.mark.parametrize("flag", ["unset", "set too late", "set, but the kernel is cached"])
def test_a_compiled_backward_that_overwrites_its_saved_tensors(compiled, flag):
    model, (x, y) = network().append(nn.GELU()), batch()  # inductor does the last layer in place
    fast = compiled(model)
    losses_of(fast, x, y).sum().backward()
    with torch._functorch.config.patch(donated_buffer=flag == "unset"):
        if "cached" in flag:
            torch.compiler.reset()
            fast = compiled(model)
        rows = jacobian.jac(losses_of(fast, x, y), list(model.parameters()))
    assert_near(as_matrix(rows), exact_jacobian(model, x, y), 1e-5)


def test_a_compiled_region_that_saves_overlapping_and_strided_views(compiled):
    data, model = torch.randn(64, 4), nn.Linear(4, 3)
    views = torch.from_numpy(data.numpy()[:8]), data, data[5::7], data[3].expand(6, 4)

    def losses(*views):
        return torch.stack([(model(view).sin() * view[:, 1:]).mean() for view in views])

    rows = jacobian.jac(compiled(losses)(*views), model.weight)
    assert_near(as_matrix(rows), as_matrix(loop_rows(losses(*views), [model.weight])), 1e-5)


def test_an_intermediate_of_a_compiled_region_is_refused(compiled):
    model, (x, _) = network(), batch()
    losses, hidden = compiled(lambda x: (model[3](h := model[:3](x)).mean(0), h))(x)
    with pytest.raises(RuntimeError, match="one compiled region"):
        jacobian.jac(losses, hidden)
    assert torch.equal(jacobian.gramian(hidden.sum(0), [hidden]), len(x) * torch.eye(16))


def test_a_compiled_backward_is_left_as_it_was(compiled):
    model, (x, y) = network(), batch()
    fast = compiled(model)
    losses_of(fast, x, y).sum().backward()
    jacobian.gramian(losses := losses_of(fast, x, y))
    with pytest.raises(RuntimeError, match="donated buffers"):
        losses.sum().backward(retain_graph=True)


def test_donated_buffers_that_cannot_be_copied_name_the_flag(compiled, fill_grads, monkeypatch):
    monkeypatch.setattr(torch_private, "compiled_passes_on_copies", lambda *_: None)
    model, (x, y) = network(), batch()
    params, fast = list(model.parameters()), compiled(model)
    losses_of(fast, x, y).sum().backward()
    before = flat_grads(params)
    with pytest.raises(RuntimeError, match=r"`torch\._functorch\.config\.donated_buffer = False`"):
        fill_grads(losses_of(fast, x, y), params, UPGrad())
    assert torch.equal(flat_grads(params), before)


def test_without_donated_buffers_both_kinds_of_backward_alternate(compiled):
    model, (x, y) = network(), batch()
    matrix, fast = exact_jacobian(model, x, y), compiled(model)
    with torch._functorch.config.patch(donated_buffer=False):
        for _ in range(2):
            losses_of(fast, x, y).sum().backward()
            aggregate_backward(losses_of(fast, x, y), UPGrad())
    assert_near(flat_grads(model.parameters()), 2 * (matrix.sum(0) + UPGrad()(matrix)), 1e-4)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("32", 1e-5), ("bf16-mixed", 2**-4), ("16-mixed", 2**-7)]
)
def test_lightning_with_manual_optimisation(precision, tolerance, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Tasks(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.automatic_optimization = False
            self.model, self.aggregator = model, UPGrad()

        def training_step(self, batch):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            losses, scale = losses_of(self.model, *batch), 1.0
            if (scaler := getattr(self.trainer.precision_plugin, "scaler", None)) is not None:
                losses, scale = scaler.scale(losses), scaler.get_scale()
            aggregate_backward(losses, self.aggregator, loss_scale=scale, report=self.report)
            optimizer.step()

        def report(self, conflicts):
            self.log("cosine", conflicts.cosines[0, 1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    model, data = network(), [batch() for _ in range(3)]
    start, twin = values(model), copy.deepcopy(model).double()
    for x, y in data:
        matrix = exact_jacobian(twin, x, y)
        nn.utils.vector_to_parameters(values(twin) - 0.05 * UPGrad()(matrix), twin.parameters())

    options = {"precision": precision}
    if precision == "16-mixed":  # on a CPU, Lightning would otherwise switch to bf16
        scaler = torch.amp.GradScaler("cpu", 256.0)
        options = {"plugins": [lightning.plugins.MixedPrecision(precision, "cpu", scaler)]}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=tmp_path,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Tasks(model), torch.utils.data.DataLoader(data, batch_size=None))
    assert_near(values(model) - start, values(twin) - start, tolerance)
    cosine = torch.cosine_similarity(matrix[0], matrix[1], 0)
    assert abs(trainer.callback_metrics["cosine"] - cosine) < tolerance


@kinds
@pytest.mark.parametrize("aggregator", [Mean(), UPGrad(), squashed], ids=["norms", "G", "J"])
def test_the_report_holds_unscaled_statistics(device, per, aggregator, fill_grads):
    model, (x, y), seen = network().to(device), batch(device), []
    params, matrix = list(model.parameters()), exact_jacobian(model, x, y, per)
    losses = 512 * losses_of(model, x, y, per)
    weights = fill_grads(losses, params, aggregator, loss_scale=512, report=seen.append)
    (conflicts,) = seen
    assert_near(conflicts.gramian, matrix @ matrix.T, 1e-5)
    assert_near(conflicts.norms, matrix.norm(dim=1), 1e-5)
    assert_near(conflicts.cosines, torch.cosine_similarity(matrix[:, None], matrix, 2), 1e-5)
    assert_near(flat_grads(params) / 512, aggregator(matrix), 1e-4)
    if aggregator is squashed:
        assert conflicts.weights is weights is None
    else:
        assert torch.equal(conflicts.weights, weights)


@kinds
@pytest.mark.parametrize("aggregator", [Mean(), UPGrad(), squashed], ids=["norms", "G", "J"])
def test_the_report_takes_no_further_backward_pass(per, aggregator):
    model, (x, y) = network(), batch()

    def passes(report):
        output, calls = model(x), []
        output.register_hook(calls.append)
        aggregate_backward(losses_of(lambda _: output, x, y, per), aggregator, report=report)
        return len(calls)

    assert passes(lambda conflicts: conflicts.cosines) == passes(None) > 0


def test_a_zero_gradient_has_cosines_of_zero():
    matrix = torch.tensor([[3.0, 4.0], [0.0, 0.0], [-6.0, -8.0]], dtype=torch.float64)
    conflicts = Conflicts(matrix @ matrix.T, None)
    assert conflicts.norms.tolist() == [5, 0, 10]
    assert conflicts.cosines.tolist() == [[1, 0, -1], [0, 0, 0], [-1, 0, 1]]


def test_an_overflow_is_reported_as_not_finite():
    w, seen = nn.Parameter(torch.ones(2)), []
    aggregate_backward(w * torch.tensor([1, torch.inf]), UPGrad(), report=seen.append)
    assert not seen[0].norms.isfinite().all()
    assert seen[0].weights.isnan().all()


@pytest.mark.parametrize(
    ("report", "error"), [(True, TypeError), (lambda conflicts: 1 / 0, ZeroDivisionError)]
)
def test_a_bad_report_writes_nothing_and_keeps_the_graph(report, error):
    model, (x, y) = network(), batch()
    losses = losses_of(model, x, y)
    with pytest.raises(error):
        aggregate_backward(losses, Mean(), report=report)
    assert all(param.grad is None for param in model.parameters())
    aggregate_backward(losses, Mean())
    assert_near(flat_grads(model.parameters()), exact_jacobian(model, x, y).mean(0), 1e-5)
