"""A rule never vanishes in silence, and Ctrl-C leaves nothing of it behind."""

import copy
import itertools
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwright.modules
from gradwright.modules import BackwardModule, attach, override, rules
from tests.modules.layers import gradient, ruled


@pytest.mark.parametrize("drop", ["restored", "deleted", "replaced"])
def test_a_forward_that_other_code_has_replaced_raises(drop):
    layer = nn.Tanh()
    found = layer.forward
    layer.forward = lambda x: found(x)
    attach(layer, rules.GradientReversal())
    assert gradient(layer, torch.zeros(1)).item() == -1
    if drop == "deleted":
        del layer.forward
    else:
        layer.forward = found if drop == "restored" else torch.tanh
    with pytest.raises(RuntimeError, match=r"without rule `GradientReversal` of layer `Tanh`"):
        gradient(layer, torch.zeros(1))
    with torch.no_grad():
        assert layer(torch.zeros(1)).item() == 0


def test_other_code_may_wrap_a_rule():
    layer = nn.Tanh()
    handle = attach(layer, rules.GradientReversal())
    found = layer.forward
    layer.forward = lambda x: 2 * found(x)
    assert [gradient(layer, torch.zeros(1)).item() for _ in range(2)] == [-2, -2]
    handle.remove()
    assert gradient(layer, torch.zeros(1)).item() == 2


def test_a_shallow_copy_raises_once_it_differs():
    twin = copy.copy(ruled(nn.LeakyReLU(2.0), rules.GradientReversal))
    assert gradient(twin, -torch.ones(1)).item() == -2
    twin.negative_slope = 3.0
    with pytest.raises(RuntimeError, match=r"use copy\.deepcopy"):
        twin(torch.ones(1))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("key", [nn.Tanh, torch.tanh])
def test_a_checkpoint_is_not_recomputed_with_other_rules(reentrant, key):
    model, x = nn.Sequential(nn.Tanh()), torch.zeros(1, requires_grad=True)
    chosen = {key: rules.GradientReversal}
    with override(model, chosen):
        inside, after = (checkpoint(model, x, use_reentrant=reentrant) for _ in range(2))
        inside.backward()
    assert x.grad.item() == -1
    with pytest.raises(RuntimeError, match="run backward inside"):
        after.backward()
    before = checkpoint(model, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="not there in forward"), override(model, chosen):
        before.backward()


def interrupted(run, step):
    """Raise KeyboardInterrupt before the `step`th line of this package; say if there was one."""
    package, lines = str(Path(gradwright.modules.__file__).parent), itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == step:
            raise KeyboardInterrupt
        return trace

    outer = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(package) else None)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    return False


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupt_at_any_line_leaves_nothing(stride):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    weight, keys = model[0].weight, [set(vars(module)) for module in model.modules()]

    def run():
        with override(model, {"0": rules.FeedbackAlignment, torch.tanh: rules.StraightThrough}):
            model(torch.ones(2, requires_grad=True)).sum().backward()

    step = 0
    while interrupted(run, step):
        assert [set(vars(module)) for module in model.modules()] == keys, step
        assert not any(module._forward_hooks for module in model.modules()), step
        assert type(model[0]._parameters) is dict, step
        assert model[0].weight is weight, step
        assert not torch.overrides.has_torch_function([weight]), step
        weight.grad = None  # Outside a rule's backward, `set_grad_of` writes `.grad`.
        assert BackwardModule.set_grad_of(weight, weight.detach()) is weight.grad, step
        step += stride
    assert step > 1000
    other = threading.Thread(target=run, daemon=True)  # It would wait for a lock that was left.
    other.start()
    other.join(60)
    assert not other.is_alive()
