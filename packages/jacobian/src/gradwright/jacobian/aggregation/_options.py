"""Checks of the aggregators' options. Each takes a name and a value, and returns what to store."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Check = Callable[[str, Any], Any]
Vector = Tensor | Sequence[float] | Mapping[str, float]


def number(
    low: float = 0, high: float = math.inf, *, strict: bool = False, below: bool = False
) -> Check:
    """A finite real number from `low`, which `strict` excludes, to `high`, which `below` does."""
    expected = f"a finite number {'>' if strict else '≥'} {low}"
    expected += f" and {'<' if below else '≤'} {high}" if high < math.inf else ""

    def check(name: str, value: Any) -> float:
        value = _scalar(name, value, numbers.Real, expected)
        is_excluded = (strict and value == low) or (below and value == high)
        if is_excluded or not (low <= value <= high and math.isfinite(value)):
            raise ValueError(f"`{name}` must be {expected}, but is {value}.")
        return float(value)

    return check


def integer(low: int) -> Check:
    def check(name: str, value: Any) -> int:
        value = _scalar(name, value, numbers.Integral, f"an integer ≥ {low}")
        if value < low:
            raise ValueError(f"`{name}` must be an integer ≥ {low}, but is {value}.")
        return int(value)

    return check


def _scalar(name: str, value: Any, kind: type, expected: str) -> Any:
    plain = value.item() if isinstance(value, Tensor) and not value.ndim else value
    if isinstance(plain, bool) or not isinstance(plain, kind):
        raise TypeError(f"`{name}` must be {expected}, but is {value!r}.")
    return plain


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"`{name}` must be one of {choices}, but is {value!r}.")
        return value

    return check


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"`{name}` must be callable, but is {value!r}.")
    return value


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def vector(name: str, value: Any) -> Any:
    """A float64 copy on the CPU, or a dict of floats by the objectives' names.

    It is no buffer, so a parent's `.half()` does not round it.
    """
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"The keys of `{name}` must be strings, but are {list(value)}.")
        return dict(zip(value, vector(name, list(value.values())).tolist(), strict=True))
    expected = f"`{name}` must be a vector of finite real numbers, one for each row"
    if isinstance(value, Tensor) and value.is_complex():
        raise TypeError(f"{expected}, but is {value.dtype}.")
    try:
        with torch.inference_mode(False):
            copy = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{expected}, but is {value!r}.") from error
    if copy.ndim != 1 or not len(copy):
        raise ValueError(f"{expected}, but has shape {tuple(copy.shape)}.")
    if not copy.isfinite().all():
        raise ValueError(f"{expected}, but is {describe(copy)}.")
    return copy


def check_length(name: str, values: Vector | None, m: int) -> None:
    if values is not None and len(values) != m:
        raise ValueError(
            f"`{name}` must have one entry for each of the Jacobian's {m} rows, but has "
            f"{len(values)}."
        )


def describe(value: Any) -> str:
    if isinstance(value, dict):
        return repr(dict(sorted(value.items())))
    if isinstance(value, Tensor):
        entries = [f"{entry:g}" for entry in value[:8].tolist()] + ["..."] * (len(value) > 8)
        return f"[{', '.join(entries)}]"
    return getattr(value, "__name__", None) or repr(value)
