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


def test_the_engine_tells_which_nodes_it_will_run():
    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    views, seen = [a.view_as(a), b.view_as(b)], []
    y = views[0] * views[1]
    y.register_hook(lambda g: seen.extend(private.will_execute(v.grad_fn) for v in views))
    torch.autograd.grad(y, a)
    assert seen == [True, False]


def test_the_tensors_of_a_running_transform_are_recognised():
    seen = []
    torch.func.grad(lambda x: seen.extend([x, private.is_tracked_by_transform(x)]) or x)(
        torch.ones(())
    )
    assert seen[1]
    assert not private.is_tracked_by_transform(seen[0])


def test_bare_apply_builds_a_node_and_leaked_wrappers_are_recognised():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)

    x, leaked = torch.ones((), requires_grad=True), []
    assert torch.autograd.grad(private.bare_apply(Double)(x), x)[0] == 2
    torch.func.grad(lambda x: leaked.append(x) or x)(x)
    assert [private.is_wrapped(t) for t in (x, leaked[0])] == [False, True]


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


def test_recorded_suspends_the_callers_settings_and_restores_them():
    def settings():
        x = torch.ones(2, 2, requires_grad=True)
        y, threads = x @ x, torch.autograd.is_multithreading_enabled()
        return y.requires_grad, y.dtype, threads

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: 1 / 0, lambda t: t)
    with hooks, torch.autocast("cpu"), torch.no_grad():
        assert private.recorded(settings) == (True, torch.float32, False)
        assert settings() == (False, torch.bfloat16, True)
        with torch.enable_grad(), pytest.raises(ZeroDivisionError):
            settings()


def test_what_transforms_wrap_can_be_looked_into():
    def look(x):
        with private.outside_transforms():
            assert not private.transforms_active()
        seen.append(private.needs_grad(x))
        return x

    seen = []
    for flag in (True, False):
        torch.vmap(look)(torch.ones(1, requires_grad=flag))
    torch.func.grad(lambda x: seen.append(private.is_wrapped(private.unwrapped(x.long()))) or x)(
        torch.ones(())
    )
    assert seen == [True, False, False]


def test_saved_values_and_observers_are_visible():
    x = torch.ones(2, requires_grad=True)
    y = x.sin()
    assert private.saved(y.grad_fn, "self") is x
    assert not private.is_observed(y)
    y.register_hook(lambda g: None)
    assert private.is_observed(y)


def test_importing_loads_no_extra_and_no_compiler():
    heavy = "{'scipy', 'casadi', 'torch._dynamo'}"
    code = f"import sys, gradwright.bridge; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
