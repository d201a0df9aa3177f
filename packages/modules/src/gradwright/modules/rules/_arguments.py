"""Checks on the numbers that configure a rule."""

import math
from numbers import Real
from typing import Any

from torch import Tensor


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (Real, Tensor)):
        raise TypeError(f"`{name}` must be a number, got {type(value).__name__}")
    if math.isnan(value):
        raise ValueError(f"`{name}` must be a number, got nan")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not 0 < number(name, value) < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if not 0 <= number(name, value) < math.inf:
        raise ValueError(f"`{name}` must be finite and at least 0, got {value}")
    return float(value)


def factor(name: str, value: Any) -> float | Tensor:
    """A number, or a tensor, which is kept so that a schedule can change it in place."""
    return value if isinstance(value, Tensor) else number(name, value)
