"""`attach` and `override` on stock modules."""

import collections
import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from gradwright.modules import BackwardModule, attach, override, rules
from tests.modules.layers import Lambda, gradient, ruled


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    return model


STOCK = {
    "tied": tied,
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)),
    "lstm": lambda: nn.LSTM(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
}


@pytest.mark.parametrize("name", STOCK)
def test_true_gradients_to_second_order(name, device):
    def derivatives(rule):
        torch.manual_seed(0)
        model = STOCK[name]().to(device, torch.float64)
        if rule:
            attach(model, rule)
        x = hidden = torch.randn(3, 2, 4, device=device, dtype=torch.float64, requires_grad=True)
        for _ in range(2):
            with torch.backends.cudnn.flags(enabled=False):
                hidden = model(hidden * 1)
            hidden = hidden[0] if name == "lstm" else hidden
        loss = hidden.sin().sum()
        with torch.autograd.set_multithreading_enabled(False):
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), [x, *model.parameters()])

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_close(derivatives(rules.ScaleGradient(1)), derivatives(None))


@pytest.mark.parametrize("layer", [nn.Tanh, tied])
def test_a_first_derivative_from_another_thread_as_on_a_gpu(layer):
    def second_derivative(rule, **options):
        torch.manual_seed(0)
        model, x = layer(), torch.randn(3, 4, requires_grad=True)
        if rule:
            attach(model, rule)
        for _ in range(100):  # This thread's node numbers get ahead of the other's.
            x.sin()
        loss = model(model(x)).sin().sum()
        with ThreadPoolExecutor(1) as pool:
            (slope,) = pool.submit(torch.autograd.grad, loss, x, create_graph=True).result()
        return torch.autograd.grad(slope.square().sum(), x, **options)

    with pytest.raises(RuntimeError, match=r"ScaleGradient.*retain_graph=True to the last pass"):
        second_derivative(rules.ScaleGradient(1))
    assert_close(
        second_derivative(rules.ScaleGradient(1), retain_graph=True), second_derivative(None)
    )


def test_torch_func_replays_the_same_random_numbers():
    layer = ruled(nn.Dropout(), rules.ScaleGradient(3))
    y, pull_back = torch.func.vjp(layer, torch.ones(64))
    assert_close(pull_back(torch.ones(64))[0], 3 * y)


def test_cached_parametrizations_and_sparse_gradients():
    layer = ruled(parametrizations.weight_norm(nn.Linear(2, 2)), lambda grad: grad)
    expected = torch.autograd.grad(layer(torch.ones(2)).sum(), list(layer.parameters()))
    with parametrize.cached():
        y = layer(torch.ones(2))
    assert_close(torch.autograd.grad(y.sum(), list(layer.parameters())), expected)
    table = ruled(nn.Embedding(3, 1, sparse=True), lambda grad: None)
    table(torch.tensor([1, 1])).sum().backward()
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 2, 0]


def test_removal_in_any_order_leaves_no_trace():
    layer = nn.Identity()
    before, signature = dict(vars(layer)), inspect.signature(layer.forward)
    first, second = (attach(layer, rules.ScaleGradient(scale)) for scale in (2, 3))
    assert inspect.signature(layer.forward) == signature
    assert gradient(layer, torch.ones(1)).item() == 6
    first.remove()
    assert gradient(layer, torch.ones(1)).item() == 3
    second.remove()
    second.remove()
    assert vars(layer) == before


def test_override_by_type_and_name_outlasts_its_block_only_in_the_graph():
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity(), nn.Identity()))
    x = torch.ones(1, requires_grad=True)
    with override(model, {nn.Identity: rules.ScaleGradient(2), "1.*": lambda g: 3 * g}) as found:
        y = model(x)
    y.backward()
    assert (x.grad.item(), list(found)) == (18, ["0", "1.0", "1.1"])
    assert gradient(model, x).item() == 1


def test_a_failed_override_leaves_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    for key, error in (("fc", ValueError), (nn.ReLU, TypeError), (3, TypeError)):
        chosen = {nn.Linear: rules.FeedbackAlignment, key: rules.FeedbackAlignment}
        with pytest.raises(error, match=r"`rules`|ReLU"), override(model, chosen):
            pass
        assert list(model.state_dict()) == ["0.weight", "0.bias"]
        assert not any("forward" in vars(module) for module in model)


def test_rule_parameters_are_found_and_needs_follow_the_pass():
    needs = []

    class Gain(BackwardModule):
        def __init__(self):
            super().__init__()
            self.register_parameter("gain", nn.Parameter(torch.tensor(2.0)))

        def backward(self, grad):
            needs.append((self.needs_input_grad, self.needs_grad(self.gain)))
            self.set_grad_of(self.gain, grad.sum())
            return self.gain * grad

    layer = copy.deepcopy(ruled(nn.Tanh(), Gain))
    assert gradient(layer, torch.ones(1)).item() == 2
    layer(torch.ones(3)).sum().backward()
    assert {n: p.grad.item() for n, p in layer.named_parameters()} == {"backward_rule.gain": 3}
    assert needs == [((True,), False), ((False,), True)]


def test_only_what_the_rule_declares_is_saved():
    for rule, count in ((rules.StraightThrough, 0), (lambda g: g, 2), (rules.ATan, 1)):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            rules.Spike(rule)(torch.ones(2, requires_grad=True))
        assert len(saved) == count


def test_a_packed_sequence():
    layer, x = nn.GRU(3, 3), torch.randn(4, 2, 3)

    def run(x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [4, 2]))[0].data

    true = gradient(run, x)
    attach(layer, rules.ScaleGradient(2))
    assert_close(gradient(run, x), 2 * true)


def test_a_scheduled_scale_reaches_the_copies_that_override_makes():
    layer, scale = nn.Identity(), torch.tensor(2.0)
    with override(layer, {"": rules.GradientReversal(scale)}):
        scale.fill_(3)
        assert gradient(layer, torch.ones(1)).item() == -3


def test_named_tuples_in_a_compiled_graph():
    pair = collections.namedtuple("Pair", "first second")
    layer = ruled(Lambda(lambda x: (pair(x * 1, x * 2), x.max(0))), rules.ScaleGradient(3))

    def run(x):
        both, largest = layer(x)
        return both.second + largest.values

    torch.compiler.reset()
    for call in (run, torch.compile(run, backend="aot_eager", fullgraph=True)):
        assert gradient(call, torch.ones(1)).item() == 9
