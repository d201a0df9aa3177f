"""Finite differences are right or raise, whatever the function's scale and noise."""

import math

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

from gradwright.bridge import numpy_op


def slope(function, x, **options):
    op = numpy_op(function, first_order="finite_difference", **options)
    return jacobian(op, torch.tensor(x, dtype=torch.float64))


SMOOTH = {
    "small": (np.log, 1e-5, 1e5),
    "tiny, and raises outside its domain": (math.sqrt, 1e-16, 5e7),
    "a pole nearby": (lambda x: 1 / x**2, 1e-9, -2e27),
    "a narrow peak": (lambda x: np.exp(-((x / 1e-9) ** 2)), 1e-9, -2e9 / np.e),
    "tiny beside its scale": (np.exp, 1e-13, 1),
    "large": (np.sin, 1e6, np.cos(1e6)),
    "large, at its scale": (np.log, 1e12, 1e-12),
    "fast": (lambda x: np.sin(1e4 * x), 0.3, 1e4 * np.cos(3e3)),
    "an offset": (lambda x: 1e9 + np.sin(x), 0.3, np.cos(0.3)),
    "near a kink": (np.abs, 1e-7, 1),
    "flat near a kink": (lambda x: np.maximum(x, 0), -1e-3, 0),
    "near a jump": (lambda x: np.floor(x) + x, 0.999, 1),
    "a minimum": (np.cosh, 0.0, 0),
    "an inflection": (lambda x: x**3, 0.0, 0),
    "constant but for rounding": (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2, 0.7, 0),
    "a little noise": (lambda x: np.exp(x) + 1e-7 * np.sin(1e15 * x), 0.3, np.exp(0.3)),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_the_step_follows_the_function(name):
    function, x, expected = SMOOTH[name]
    assert slope(function, x).item() == pytest.approx(expected, rel=1e-3, abs=1e-9 * (not expected))


def test_entries_of_very_different_sizes():
    x = torch.tensor([1e-8, 1.0, 1e8], dtype=torch.float64)
    op = numpy_op(np.log, first_order="finite_difference")
    assert_close(jacobian(op, x), (1 / x).diag(), rtol=1e-5, atol=0)
    assert_close(
        torch.func.jvp(op, (x[:2],), (torch.ones(2).double(),))[1], 1 / x[:2], rtol=1e-3, atol=0
    )
    twice = numpy_op(np.log, lambda g, y, x: g / x, second_order="finite_difference")
    assert_close(hessian(lambda x: twice(x).sum(), x), -(x**-2).diag(), rtol=1e-5, atol=0)


def cube_root(p):
    return scipy.optimize.bisect(lambda x: x**3 - p, 0, 3, xtol=1e-4)


ROUGH = {
    "a jump": (np.sign, 0.0),
    "a kink": (np.abs, 0.0),
    "a tolerance": (cube_root, 2.0),
    "a tolerance in one term": (lambda p: p + cube_root(p), 2.0),
    "single precision inside": (lambda x: np.float64(np.float32(x) + np.float32(273.15)), 0.3),
    "two digits": (lambda x: np.round(np.sin(x), 2), 0.7),
    "a coarse staircase": (lambda x: np.round(20 * x) / 20, 0.5),
    "noise": (lambda x: x + 0.1 * np.sin(1e15 * x), 0.3),
}


@pytest.mark.parametrize("name", ROUGH)
def test_steps_that_disagree_raise(name):
    with pytest.raises(RuntimeError, match=r"Finite differences of .* not reliable"):
        slope(*ROUGH[name])


def test_a_given_step_is_used_and_checked():
    assert slope(cube_root, 2.0, step=0.05).item() == pytest.approx(2 ** (-2 / 3) / 3, rel=1e-2)
    with pytest.raises(RuntimeError, match="`step` and its half"):
        slope(np.sign, 0.0, step=0.05)


def test_a_smooth_function_takes_five_calls():
    calls = []
    slope(lambda x: calls.append(x) or np.exp(x), 0.3)
    assert len(calls) == 1 + 5
