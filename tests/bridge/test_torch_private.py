"""Pins the private torch names that the bridge relies on."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from gradwright.bridge import _torch_private as private


def test_active_transforms_are_visible():
    seen = []
    torch.vmap(lambda x: seen.append(private.transforms_active()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(private.forward_mode_active())
    assert seen == [True, True]
    assert not private.transforms_active()
    assert not private.forward_mode_active()


def test_forward_mode_can_be_turned_on_inside_a_function():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with private.enable_forward_mode():
                return forward_ad.unpack_dual(x * 2).tangent.clone()

        jvp = staticmethod(lambda ctx, t: t)

    with forward_ad.dual_level():
        assert Probe.apply(forward_ad.make_dual(torch.zeros(()), torch.ones(()))) == 2


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_batch_of_is_grads_batched_can_be_removed_and_put_back(size):
    def hook(g):
        level, found = private.innermost_legacy_batch(g)
        plain = private.remove_legacy_batch(g, level, found)
        assert (found, plain.shape, private.is_legacy_batched(plain)) == (size, (size, 3), False)
        return private.add_legacy_batch(2 * plain, level)

    x, v = torch.ones(3, requires_grad=True), torch.randn(size, 3)
    y = x.clone()
    y.register_hook(hook)
    assert torch.equal(torch.autograd.grad(y, x, v, is_grads_batched=True)[0], 2 * v)


def test_fake_tensors_are_recognised():
    with FakeTensorMode():
        fake = torch.ones(1)
    assert private.is_fake(fake)
    assert not private.is_fake(torch.ones(1))


def test_the_compiler_is_visible_and_can_be_interrupted():
    assert not private.frame_callback()
    probe = torch.compiler.disable(lambda: private.frame_callback(), recursive=False)
    assert torch.compile(lambda: probe(), backend="eager")()
    with pytest.raises(Exception, match="our reason"):
        torch.compile(lambda: private.graph_break("our reason"), backend="eager", fullgraph=True)()


def test_importing_loads_no_extra_and_no_compiler():
    heavy = "{'scipy', 'casadi', 'torch._dynamo'}"
    code = f"import sys, gradwright.bridge; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
