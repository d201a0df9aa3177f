"""Cutting a CasADi function at the solvers that it calls, so that each is an op of its own.

Inside another function a solver keeps no status, and its derivatives are CasADi's. `ca.qpsol`
always returns such a function, with the QP solver proper between two expressions.
"""

from collections.abc import Sequence
from typing import Any

import casadi as ca
from torch import Tensor

from . import fields, kinds
from .checks import has_switch
from .expressions import matrix_op
from .integrators import has_jumps, restarted
from .optimisers import Optimiser


def build(function: Any, on_failure: str, built: dict[int, Any]) -> Any:
    """Return the op of matrices for any function. `built` has those of the solvers met so far."""
    if hash(function) not in built:
        if kinds.is_optimiser(function):
            op: Any = Optimiser(function, on_failure)
        elif has_jumps(function) and (intervals := restarted(function)) is not None:
            op = _Program(intervals, on_failure, built)
        elif function.n_in() and _can_be_cut(function) and kinds.holds(function, _stands_alone):
            op = _Program(function, on_failure, built)
        else:
            op = matrix_op(_reporting_failures(function), on_failure == "nan")
        built[hash(function)] = function, op  # the hash is an address, so keep the function
    return built[hash(function)][1]


def _reporting_failures(function: Any) -> Any:
    """Make a solver raise where it cannot be cut out, for its status cannot be read there."""

    def hides_a_failure(part: Any) -> bool:
        if part is function or not (kinds.is_root_finder(part) or kinds.is_optimiser(part)):
            return False
        return not any(fields.numbers(part, "ProtoFunction::error_on_fail", "?")[:1])

    if not kinds.holds(function, hides_a_failure):
        return function
    if (strict := fields.raising_on_failure(function)) is None:
        raise ValueError(
            f"`{function.name()}` holds a Python callback, and a solver in a conditional, a summed "
            "map, an SX expression or another solver. A failure of that solver could not be seen. "
            "Call it from an MX expression, or give it to from_casadi by itself."
        )
    return strict


def _stands_alone(function: Any) -> bool:
    tests = (kinds.is_optimiser, kinds.has_inexact_adjoint, kinds.is_root_finder, has_switch)
    return any(test(function) for test in tests)


def _can_be_cut(function: Any) -> bool:
    return function.class_name() in ("MXFunction", "Map", "OmpMap", "ThreadMap")


def _inlined(function: Any) -> Any:
    """Return the function in new symbols, with a map written out as one call for each column."""
    inputs = [ca.MX.sym("input", function.sparsity_in(i)) for i in range(function.n_in())]
    if function.class_name() == "MXFunction":
        return inputs, function.call(inputs, True, False)
    part, count = function.info()["f"], function.info()["n"]
    widths = [part.size2_in(i) for i in range(part.n_in())]
    calls = [
        part.call([m[:, k * w : (k + 1) * w] for m, w in zip(inputs, widths, strict=True)])
        for k in range(count)
    ]
    return inputs, [ca.horzcat(*column) for column in zip(*calls, strict=True)]


class _Program:
    """A list of steps. Each reads some of the matrices so far, and appends its outputs to them."""

    def __init__(self, function: Any, on_failure: str, built: dict[int, Any]) -> None:
        inputs, outputs = _inlined(function)
        graph = ca.Function("graph", inputs, outputs)
        steps = [k for k in range(graph.n_instructions()) if graph.instruction_id(k) == ca.OP_CALL]
        calls = [graph.instruction_MX(k) for k in steps]
        calls = [call for call in calls if kinds.holds(call.which_function(), _stands_alone)]
        results = [call.get_output(i) for call in calls for i in range(call.n_out())]
        symbols = [ca.MX.sym("result", result.sparsity()) for result in results]
        self.places = {hash(symbol): i for i, symbol in enumerate([*inputs, *symbols])}
        groups = [[call.dep(i) for i in range(call.n_dep())] for call in calls] + [outputs]
        cuts = [(old, new) for old, new in zip(results, symbols, strict=True) if old.is_output()]
        flat = [expression for group in groups for expression in group]
        cut = iter(ca.graph_substitute(flat, [old for old, _ in cuts], [new for _, new in cuts]))
        pieces = [
            self._piece(function.name(), [next(cut) for _ in group], inputs[0], on_failure)
            for group in groups
        ]
        solvers = [build(call.which_function(), on_failure, built) for call in calls]
        self.steps, self.last = list(zip(pieces, solvers, strict=False)), pieces[-1]

    def _piece(self, name: str, expressions: Sequence[Any], first: Any, on_failure: str) -> Any:
        """Return the op that computes some expressions, and the places of its inputs."""
        used = ca.symvar(ca.veccat(*expressions)) or [first]  # an input also gives the batch axes
        op = matrix_op(ca.Function(name, used, list(expressions)), on_failure == "nan")
        return op, [self.places[hash(symbol)] for symbol in used]

    def __call__(self, *inputs: Tensor) -> Any:
        matrices = list(inputs)
        for (prepare, places), solver in self.steps:
            matrices += solver(*prepare(*[matrices[i] for i in places]))
        finish, places = self.last
        return finish(*[matrices[i] for i in places])
