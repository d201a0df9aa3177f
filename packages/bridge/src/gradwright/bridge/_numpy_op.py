"""`numpy_op`: a NumPy function and a derivative rule, as a torch op."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Literal, SupportsIndex, TypeVar, overload

from ._calls.errors import require_callable
from ._calls.rules import RuleCall, RuleOptions
from ._op import BlackBoxOp

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)
_NO_THIRD_ORDER = (
    "has no third derivative: finite differences serve the second only. Drop `second_order` and "
    "give it a rule that is itself an op."
)


class NumpyOp(BlackBoxOp, RuleOptions):
    """What `numpy_op` returns. Call it with tensors; add rules with its three decorators."""

    def defvjp(self, rule: Rule) -> Rule:
        """Set the rule `vjp(cotangent, output, *args, **kwargs)`, and return it."""
        return self._define("vjp", rule)

    def defjvp(self, rule: Rule) -> Rule:
        """Set the rule `jvp(tangents, output, *args, **kwargs)`, and return it."""
        return self._define("jvp", rule)

    def defjacobian(self, rule: Rule) -> Rule:
        """Set the rule `jacobian(output, *args, **kwargs)`, and return it."""
        return self._define("jacobian", rule)

    def _define(self, kind: str, rule: Rule) -> Rule:
        require_callable(kind, rule)
        self._rules = {**self._rules, kind: rule}  # earlier calls keep the rules they had
        return rule

    def _each_rule(self) -> dict[str, "NumpyOp"]:
        """Return, for each rule, an op that has only that one."""
        ops = {kind: object.__new__(NumpyOp) for kind in self._rules}
        for kind, op in ops.items():
            op.__setstate__({**vars(self), "_rules": {kind: self._rules[kind]}})
        return ops

    def _new_call(self) -> RuleCall:
        return (self._call_type or RuleCall)(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Used as a decorator, the op has taken the name that pickle would find the function by.
        name = vars(self).get("__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else super().__reduce_ex__(protocol)


@overload
def numpy_op(
    forward: Function,
    vjp: Function | None = None,
    jvp: Function | None = None,
    jacobian: Function | None = None,
    *,
    copy: bool = True,
    residuals: bool = False,
    second_order: Literal["finite_difference"] | None = None,
    first_order: Literal["finite_difference"] | None = None,
    step: float | None = None,
    vectorized: bool = False,
    workers: int = 1,
    output_shapes: Any = None,
) -> NumpyOp: ...


@overload
def numpy_op(forward: None = None, **options: Any) -> Callable[[Function], NumpyOp]: ...


def numpy_op(  # type: ignore[misc]
    forward: Function | None = None,
    vjp: Function | None = None,
    jvp: Function | None = None,
    jacobian: Function | None = None,
    *,
    copy: bool = True,
    residuals: bool = False,
    second_order: Literal["finite_difference"] | None = None,
    first_order: Literal["finite_difference"] | None = None,
    step: float | None = None,
    vectorized: bool = False,
    workers: int = 1,
    output_shapes: Any = None,
) -> NumpyOp | Callable[[Function], NumpyOp]:
    """Make a torch op of a NumPy function. Also a decorator, with or without options.

    Any one rule serves reverse mode, forward mode, `torch.func` and batched gradients. A rule that
    is itself an op makes higher derivatives exact. Outputs keep their kind (real, complex or
    integer), and take the precision of the tensor inputs and the device of the first.

    Args:
        forward: `forward(*args, **kwargs)` gets an array in place of each tensor, and returns an
            array or nested tuples, lists and dicts of them.
        vjp: `vjp(cotangent, output, *args, **kwargs)` returns a gradient per positional argument,
            bare if there is one. None means that the output does not depend on the argument.
        jvp: `jvp(tangents, output, *args, **kwargs)` returns the output's tangent. `tangents` is
            a tuple with an entry per positional argument, None for one that is not a tensor.
        jacobian: `jacobian(output, *args, **kwargs)` returns, per positional argument, an array
            of shape `output.shape + arg.shape` or None, bare if there is one. For a nested output
            it returns that for each leaf, nested alike. It runs once per call.
        copy: If true, user code gets arrays of its own and its results are copied. If false, it
            gets read-only views and must not keep or reuse the arrays it returns.
        residuals: If true, `forward` returns `(output, saved)` and the rules get `saved=`.
        second_order: `"finite_difference"` gives second derivatives as differences of the first.
        first_order: `"finite_difference"` stands in for the rule when there is none.
        step: The step of the finite differences, relative to `max(|x|, 1)`. By default steps are
            tried until some agree. If none do, the derivative raises.
        vectorized: If true, `forward`, `vjp` and `jvp` accept leading batch axes, and run once
            under `vmap`. Every tensor argument gets the same batch axes.
        workers: The number of threads that share the loop over a batch.
        output_shapes: Keeps the op inside a compiled graph. A shape, or shapes nested like the
            output, or a function of the op's arguments (as tensors) that returns either. A tensor
            in place of a shape also gives the kind of its dtype.

    Returns:
        The op; or, without `forward`, a decorator that makes it.
    """
    for name, method in (("first_order", first_order), ("second_order", second_order)):
        if method not in (None, "finite_difference"):
            raise ValueError(f'`{name}` must be None or "finite_difference", but got {method!r}.')
    if step is not None and not (isinstance(step, (int, float)) and 0 < step < float("inf")):
        raise ValueError(f"`step` must be a positive number, but got {step!r}.")

    def decorate(function: Function) -> NumpyOp:
        require_callable("forward", function)
        op = NumpyOp(function, output_shapes, workers)
        functools.update_wrapper(op, function, ("__module__", "__qualname__", "__doc__"), ())
        op._copy, op._residuals, op._vectorized = copy, residuals, vectorized
        op._first_order, op._second_order, op._step = first_order, second_order, step
        if second_order is not None:
            op._order_limit = 2, _NO_THIRD_ORDER
        op._rules = {}
        for kind, rule in (("vjp", vjp), ("jvp", jvp), ("jacobian", jacobian)):
            if rule is not None:
                op._define(kind, rule)
        return op

    return decorate if forward is None else decorate(forward)
