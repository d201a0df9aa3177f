import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import safe


@pytest.fixture
def x(device):
    return torch.tensor([-1.5, -2.5], device=device, requires_grad=True)


def under(mode, function):
    with mode():
        return function()


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


class ReturnsNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return None


@pytest.mark.parametrize(
    ("case", "reason", "words"),
    [
        (lambda x: (x.softmax(0), x), "ok", "fine"),
        (lambda x: (x, x), "ok", "fine"),
        (lambda x: (x.clamp(min=-2), x), "ok", "1 of its 2 entries are zero"),
        (lambda x: (x.sum(), [None]), "not_a_tensor", "NoneType"),
        (lambda x: (x.sum(), x.detach()), "frozen", "requires_grad_()"),
        (lambda x: (x.sum(), x.long()), "not_floating_point", "int64"),
        (lambda x: (under(torch.no_grad, x.sum), x), "no_grad", "no_grad"),
        (lambda x: (x.detach().sum(), x), "no_grad", "detach()"),
        (lambda x: (under(torch.inference_mode, x.sum), x), "inference_mode", "inference_mode"),
        (lambda x: (x.sum(), x * 2), "not_in_graph", "may be unused"),
        (lambda x: ((parts := x.split(1))[0], parts[1]), "not_in_graph", "may be unused"),
        (lambda x: (x.sum(), x[:1]), "derived_from_used", "is a slice"),
        (lambda x: (x[0] * 2, x[0]), "derived_from_used", "is a slice"),
        (lambda x: (x.sum(), x.double()), "derived_from_used", "is a cast"),
        (lambda x: (x.sum(), x.view(2, 1).double()), "derived_from_used", "cast of a view"),
        (lambda x: (x.sum(), under(torch.no_grad, lambda: x[:1])), "derived_from_used", "view"),
        (lambda x: (x.round().exp() * 2, x), "vanishes", "`round`"),
        (lambda x: (x.exp().sign(), x), "vanishes", "`sign`"),
        (lambda x: (x.clamp(0, 1).exp(), x), "vanishes", "`clamp`"),
        (lambda x: ((x * 2).relu().exp(), x), "vanishes", "`relu`"),
        (lambda x: (x.relu() + x.floor(), x), "vanishes", "other paths it vanishes at `relu`"),
        (lambda x: (x.neg() + x * 1, x), "vanishes", "cancel"),
        (lambda x: (hooked(x * 2, torch.zeros_like).exp(), x), "vanishes", "a hook"),
        (lambda x: (ReturnsNone.apply(x * 2), x), "vanishes", "returns None"),
        (lambda x: (torch.where(x > 0, (x * 2).sqrt(), x), x), "non_finite", "`sqrt`"),
        (lambda x: ((x + 1.5).log(), x), "non_finite", "`log`"),
        (lambda x: (hooked(x * 2, lambda g: g / 0).exp(), x), "non_finite", "in a hook"),
        (lambda x: (torch.igamma(-x, -x.detach()), x), "backward_fails", "not implemented"),
    ],
)
def test_each_cause_is_told_apart(x, case, reason, words):
    (diagnosis,) = safe.explain(*case(x))
    assert diagnosis.reason == reason
    assert diagnosis.ok == (reason == "ok")
    assert words in str(diagnosis)


def test_a_module_is_reported_by_parameter_name(device):
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)).to(device)
    nn.init.constant_(model[0].bias.requires_grad_(False), -100)
    report = safe.explain(model(torch.randn(4, 2, device=device)), model)
    assert {name: (d.reason, d.op) for name, d in report.items()} == {
        "0.weight": ("vanishes", "relu"),
        "0.bias": ("frozen", None),
        "2.weight": ("vanishes", "addmm"),
        "2.bias": ("ok", None),
    }
    assert str(report["0.bias"]).startswith("0.bias: is frozen")


def test_a_broken_node_is_blamed_only_for_the_inputs_behind_it(x):
    overwritten, fine = (x.detach().clone().requires_grad_() for _ in range(2))
    freed, changed = x.sin().sum(), overwritten.exp()
    freed.backward()
    report = safe.explain(freed + changed.add_(1) + fine, [x, overwritten, fine])
    assert [(d.reason, d.op) for d in report] == [
        ("graph_freed", "sin"),
        ("modified_in_place", "exp"),
        ("ok", None),
    ]


def test_a_nan_on_another_inputs_path_is_not_blamed(x):
    w = torch.zeros_like(x, requires_grad=True)
    report = safe.explain((w.sqrt() + x.round()).sum(), {"x": x, "w": w})
    assert [d.op for d in report.values()] == ["round", "sqrt"]


def test_anomaly_mode_supplies_the_source_line(x):
    with torch.autograd.set_detect_anomaly(True):
        y = torch.where(x > 0, x.sqrt(), x)
        (diagnosis,) = safe.explain(y, x)
        assert torch.is_anomaly_enabled()
    assert __file__ in diagnosis.message
    assert "y = torch.where(x > 0, x.sqrt(), x)" in diagnosis.message


def test_nothing_is_changed(x):
    hidden = x.sin()
    hidden.retain_grad()
    y, random_state = hidden * 2, torch.get_rng_state()
    assert safe.explain(y, x)[0].ok
    assert (x.grad, hidden.grad) == (None, None)
    y.sum().backward(retain_graph=True)
    safe.explain(y, [x, hidden])
    assert hidden.grad.tolist() == [2, 2]
    assert torch.equal(x.grad, 2 * x.cos())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_sparse_and_empty_gradients_are_fine():
    table, empty = nn.Embedding(3, 2, sparse=True), torch.zeros(0, requires_grad=True)
    y = table(torch.tensor([1, 1])).sum() + empty.sum()
    assert [d.reason for d in safe.explain(y, [table.weight, empty])] == ["ok", "ok"]


def test_a_reentrant_checkpoint_is_offered_as_a_cause():
    layer = nn.Linear(2, 2)
    y = checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=True)
    assert "use_reentrant=False" in safe.explain(y, layer)["weight"].message
    with pytest.warns(UserWarning, match="None of the inputs"):
        y = checkpoint(layer, torch.ones(2), use_reentrant=True)
    assert "use_reentrant=False" in safe.explain(y, layer)["weight"].message
