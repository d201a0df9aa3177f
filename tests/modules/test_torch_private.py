"""torch's private names still mean what this package takes them to."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gradwright.modules import _torch_private


def test_private_torch_names_still_mean_the_same():
    private, x, seen = _torch_private, torch.ones(1, requires_grad=True), []
    assert {private.PARAMETERS, private.BUFFERS, private.CHILDREN} <= private.MODULE_INTERNALS
    assert private.share_memory(x, x.detach())
    assert private.version(torch.ones(1).add_(1)) == 1
    assert not any([private.in_func_transform(), private.in_forward_mode(), private.is_exporting()])
    with forward_ad.dual_level(), torch.autocast("cpu"):
        assert private.in_forward_mode()
        assert private.in_any_autocast()
    torch.vmap(lambda v: seen.append(private.is_func_wrapper(v)) or v)(x)
    y, aside = x * 2, x * 3
    y.register_hook(lambda _: seen.append(private.backward_keeps_graph()))
    y.register_hook(lambda _: seen.append(private.backward_will_reach(aside.grad_fn)))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, True, False, False, False]


def test_private_torch_func_names_still_mean_the_same():
    private, x, seen = _torch_private, torch.ones(1), []

    def look(v):
        seen.append((len(private.func_levels(v)), private.has_tangent(v), private.has_tangent(x)))
        return v.sum()

    def draw(v):
        with private.outside_vmaps([x]):
            torch.rand(())  # an error inside the `vmap`
        return v

    torch.func.jvp(torch.func.grad(look), (x + 1,), (x,))
    torch.vmap(draw)(x)
    assert seen == [(3, True, False)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_can_still_be_found_on_the_stack(reentrant):
    private, seen = _torch_private, []

    def region(x):
        [(holder, name, recomputing)] = private.enclosing_checkpoints()
        seen.append((private.maybe_checkpointed(), callable(getattr(holder, name)), recomputing))
        return x.sin()

    checkpoint(region, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [(True, True, False), (True, True, True)]
    assert (private.maybe_checkpointed(), list(private.enclosing_checkpoints())) == (False, [])


def test_the_stack_of_function_modes_and_the_hooks_can_still_be_read():
    private, module = _torch_private, torch.nn.Identity()
    with torch.device("meta"):
        modes = private.function_modes()
        private.set_function_modes([])
        devices = [torch.ones(1).device.type]
        private.set_function_modes(modes)
        devices.append(torch.ones(1).device.type)
    assert (len(modes), devices) == (1, ["cpu", "meta"])
    module.register_forward_hook(print)
    assert list(getattr(module, private.FORWARD_HOOKS).values()) == [print]
