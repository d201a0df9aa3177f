"""`check_derivatives` passes right rules and names wrong ones."""

import numpy as np
import pytest
import torch

from gradwright.bridge import check_derivatives, implicit, numpy_op


def wave(a, b):
    return np.sin(a) * b


def rules(error):
    return {
        "vjp": lambda g, y, a, b: (g * np.cos(a) * b, error * g * np.sin(a)),
        "jvp": lambda t, y, a, b: t[0] * np.cos(a) * b + error * t[1] * np.sin(a),
        "jacobian": lambda y, a, b: (np.diag(np.cos(a) * b), error * np.diag(np.sin(a))),
    }


@pytest.mark.parametrize("size", [3, 500])
@pytest.mark.parametrize("kind", ["vjp", "jvp", "jacobian"])
def test_a_rule_off_by_a_thousandth_is_caught_among_right_ones(kind, size, device, dtype):
    a, b = torch.randn(2, size, device=device, dtype=dtype)
    check_derivatives(numpy_op(wave, **rules(1)), a, b)
    wrong = numpy_op(wave, **{**rules(1), kind: rules(1.001)[kind]})
    with pytest.raises(
        AssertionError, match=rf"{kind} rule of `wave` for argument 1 \(`b`\).*1.00e-03"
    ):
        check_derivatives(wrong, a, b)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_at_any_scale(scale):
    x = scale * torch.tensor([1.0, 2.0])
    check_derivatives(numpy_op(np.log, lambda g, y, x: g / x), x)
    with pytest.raises(AssertionError, match="disagrees"):
        check_derivatives(numpy_op(np.log, lambda g, y, x: 1.001 * g / x), x)


def test_one_small_entry_is_enough():
    weights = np.array([1e3, 1e-2])
    op = numpy_op(lambda x: weights @ x, lambda g, y, x: g * weights * [1, 1.001])
    with pytest.raises(AssertionError, match="by entry 1"):
        check_derivatives(op, torch.ones(2))


@pytest.mark.parametrize("gradient", [None, np.full(2, np.nan)])
def test_none_and_nan_are_wrong(gradient):
    with pytest.raises(AssertionError, match="disagrees"):
        check_derivatives(numpy_op(np.sin, lambda g, y, x: gradient), torch.ones(2))


def test_any_function_nested_arguments_and_keywords():
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g / 2)

    def f(n, table, *, power):
        return {"y": n * table["good"] ** power + Halved.apply(table["bad"])}

    good, bad = torch.ones(2, requires_grad=True), torch.ones(2)
    check_derivatives(f, 2, {"good": good, "bad": bad}, kwargs={"power": 3})
    assert good.grad is None
    with pytest.raises(AssertionError, match=r"argument 1 \(`table`\)\['bad'\]"):
        check_derivatives(f, 2, {"good": good.detach(), "bad": bad}, kwargs={"power": 3})


def test_a_missing_conjugate_is_caught():
    z = torch.randn(2, dtype=torch.complex64)
    check_derivatives(numpy_op(np.exp, lambda g, y, z: g * y.conj()), z)
    with pytest.raises(AssertionError, match="disagrees"):
        check_derivatives(numpy_op(np.exp, lambda g, y, z: g * y), z)


def test_second_order():
    def exp(error):
        rule = numpy_op(lambda g, y, x: g * y, lambda u, _, g, y, x: (u * y, error * u * g, None))
        return numpy_op(np.exp, rule)

    x = torch.tensor([0.5, 1.5])
    check_derivatives(exp(1), x, order=2)
    check_derivatives(implicit(np.sqrt, lambda x, a: x * x - a), x, order=2)
    check_derivatives(lambda x: 3 * x, x, order=2)
    check_derivatives(exp(1.001), x)
    with pytest.raises(AssertionError, match="at order 2 for argument 0"):
        check_derivatives(exp(1.001), x, order=2)


def test_noise_is_tolerated_or_reported_but_never_blamed_on_the_rule():
    def noisy(level):
        return numpy_op(
            lambda x: np.sin(x) + level * np.sin(1e17 * x), lambda g, y, x: g * np.cos(x)
        )

    x = torch.tensor([0.3, 0.8])
    check_derivatives(noisy(1e-9), x)
    check_derivatives(numpy_op(lambda x: np.sin(x).astype("f4"), lambda g, y, x: g * np.cos(x)), x)
    check_derivatives(numpy_op(np.cos, lambda g, y, x: -g * np.sin(x)), torch.zeros(2))
    with pytest.raises(AssertionError, match="noisy"):
        check_derivatives(noisy(1e-3), x)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`order`"):
        check_derivatives(torch.sin, torch.ones(1), order=0)
    with pytest.raises(ValueError, match="`args`"):
        check_derivatives(torch.sin, torch.arange(2))
    with pytest.raises(ValueError, match="must return a floating"):
        check_derivatives(torch.argmax, torch.ones(2))
