import contextvars

import pytest
import torch

from gradwright import engine
from tests.engine.graphs import CallsInBackward, assert_identical, leaf


def test_backend_names_the_one_in_use(backend):
    assert engine.backend() == backend


def test_grad_keeps_the_graph_and_records_none(backend):
    x = leaf(3)
    y = x.sin().sum()
    engine.grad(y, x)
    (gradient,) = engine.grad(y, x)
    assert not gradient.requires_grad
    assert torch.equal(gradient, x.cos())


def test_create_graph_gives_second_derivatives(backend, device):
    x = leaf(3, device=device)
    (first,) = engine.grad_with_options(x.sin().sum(), x, True, True, False)
    assert_identical(engine.grad(first.sum(), x), [-x.sin()])


def test_accumulating_writes_to_the_inputs_only(backend, device):
    x, w, unused = (leaf(3, device=device) for _ in range(3))
    hidden = x * w
    for _ in range(2):
        assert (
            engine.grad_with_options(hidden.sum(), [x, x, hidden, unused], True, False, True) == []
        )
    assert_identical([x.grad, hidden.grad], [2 * w, torch.full_like(x, 2)])
    assert w.grad is None
    assert unused.grad is None


def test_a_switch_must_be_a_bool(backend):
    x = leaf()
    with pytest.raises(TypeError, match="`accumulate_grad` must be True or False, got 'no'"):
        engine.grad_with_options(x * 2, x, True, False, "no")
    assert x.grad is None


@pytest.mark.parametrize("requires_grad", [True, False])
def test_make_independent_gives_a_new_leaf_on_the_same_storage(backend, device, requires_grad):
    x = leaf(3, 2, device=device)
    source = x.sin().t()
    result = engine.make_independent(source, requires_grad)
    assert (result.is_leaf, result.requires_grad) == (True, requires_grad)
    assert (result.data_ptr(), result.stride()) == (source.data_ptr(), source.stride())
    assert source.grad_fn is not None


def test_make_independent_refuses_to_track_integers(backend):
    with pytest.raises(RuntimeError, match=r"`t` must be floating-point.*int64"):
        engine.make_independent(torch.arange(3))
    assert engine.make_independent(torch.arange(3), False).tolist() == [0, 1, 2]


def test_drop_variable_strips_the_result_and_spares_the_argument(backend, device):
    x = leaf(3, device=device)
    x.sum().backward()
    bare = engine.drop_variable(x)
    assert (bare.requires_grad, bare.grad, bare.grad_fn) == (False, None, None)
    assert bare.data_ptr() == x.data_ptr()
    assert x.requires_grad
    assert x.grad is not None
    assert_identical(engine.grad(bare.requires_grad_().sum(), bare), [torch.ones_like(x)])


@pytest.mark.parametrize("function", [engine.make_independent, engine.drop_variable])
def test_only_tensors_are_accepted(backend, function):
    with pytest.raises(TypeError, match="`t` must be a Tensor, got NoneType"):
        function(None)


def test_off_the_cpu_the_callers_context_is_handed_to_the_engine(native):
    setting, seen = contextvars.ContextVar("setting"), []
    setting.set("on")
    x = leaf(device="meta")
    y = CallsInBackward.apply(x, lambda: seen.append(torch._C._get_obj_in_tls("context")[setting]))
    engine.grad(y, x)
    engine.Plan(y, x).vjp()
    assert seen == ["on", "on"]


def test_the_extension_refuses_what_the_python_layer_would(extension):
    module, x = extension[0], leaf(3)
    y = x.sum()
    plan = module.make_plan([y], [x])
    for call in [
        lambda: module.grad(None, [x], True, False, False),
        lambda: module.grad(y, [], True, False, True),
        lambda: module.grad(y, [None], True, False, False),
        lambda: module.grad(y.detach(), [x], True, False, False),
        lambda: module.grad(y, [x.detach()], True, False, False),
        lambda: module.make_plan([], [x]),
        lambda: module.make_plan([y], []),
        lambda: module.make_plan([y], None),
        lambda: module.drop_variable(None),
        lambda: plan.vjp([], False),
        lambda: plan.vjp([y, y], False),
        lambda: module.make_plan([x * 2], [x]).vjp([torch.ones(2)], False),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            call()
    assert x.grad is None


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("differentiate", [engine.grad, lambda y, x: engine.Plan(y, x).vjp()])
def test_an_input_that_a_transform_hides_is_an_error_and_not_unused(differentiate):
    outside = torch.ones(2, requires_grad=True)

    def inner_gradient(v, by_outside):
        return differentiate((v * v * outside).sum(), [outside if by_outside else v])[0]

    with pytest.raises(RuntimeError, match=r"`inputs\[0\]` comes from outside"):
        torch.func.vjp(lambda v: inner_gradient(v, True), torch.ones(2))
    assert torch.func.vjp(lambda v: inner_gradient(v, False), torch.ones(2))[0].tolist() == [2, 2]


def test_a_subclass_is_asked_about_grad(backend):
    asked = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            asked.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.tensor(3.0).as_subclass(Logged).requires_grad_()
    assert engine.grad(x * x, x) == [6]
    assert torch.autograd.grad in asked
