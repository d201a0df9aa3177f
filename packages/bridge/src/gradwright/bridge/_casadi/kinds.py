"""Telling CasADi's kinds of function apart. `is_a` knows few of them, so most go by interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_expression(function: Any) -> bool:
    return function.class_name() in ("SXFunction", "MXFunction")


def is_optimiser(function: Any) -> bool:
    return "lam_x" in function.name_out() and _is_plugin(function)


def is_integrator(function: Any) -> bool:
    return "xf" in function.name_out() and _is_plugin(function)


def is_root_finder(function: Any) -> bool:
    return function.class_name() in _ROOT_FINDERS


def _is_plugin(function: Any) -> bool:
    return not is_expression(function) and not function.class_name().startswith(_WRAPPERS)


def has_inexact_adjoint(function: Any) -> bool:
    """Tell whether reverse mode is less accurate than forward mode.

    Under step-size control the adjoint takes steps of its own, and by default no error control
    covers its quadratures. The adjoint of a fixed-step method is the exact transpose.
    """
    return is_integrator(function) and function.class_name() not in ("RungeKutta", "Collocation")


def holds(function: Any, test: Callable[[Any], bool]) -> bool:
    """Tell whether `test` is true of a function, or of one whose derivatives it relies on."""
    pending, seen = [function], set()
    while pending:
        if hash(part := pending.pop()) not in seen:
            seen.add(hash(part))
            if test(part):
                return True
            # A solver's derivatives come from its equations, whatever it solves them with.
            solves = is_root_finder(part) or is_integrator(part)
            pending += [part.oracle()] if solves else part.find_functions(0)
    return False


def over_batch(op: Callable[..., Any], *matrices: Tensor) -> Any:
    """Apply an op of one example's matrices to matrices `[*batch, rows, columns]`."""
    for _ in range(matrices[0].ndim - 2):
        op = torch.vmap(op)
    return op(*matrices)


_ROOT_FINDERS = ("Newton", "FastNewton", "KinsolInterface", "ImplicitToNlp", "Bisection")
_WRAPPERS = ("Map", "OmpMap", "ThreadMap", "Switch", "External", "CallbackInternal")
