"""`forward_laplacian`: run a function as it is, and carry a jet beside each of its tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._gradients.passes import Pullback
from ..._shared import torch_private as private
from ..._shared.graph import keep_freeable, recording, walk
from ..._shared.ops.table import DETACHED
from ..._shared.torch_private import version_of
from ..._shared.undo import Undo, interruptible
from ..independence import refuse_mixing
from ..operators import jacobian, laplacian
from ..points import Dims, check_coordinates, columns_of
from .jet import Jet, NotCovered
from .rules import FORMULAS, OUT_OF_PLACE, RULES, Op


def recording_context() -> tuple[object, ...]:
    """Changes under `no_grad`, and inside a Function's forward, a checkpoint or a transform."""
    hooks, level = private.saved_tensor_hooks(), private.functorch.maybe_current_level()
    return torch.is_grad_enabled(), private.forward_mode_allowed(), hooks, level


class _Carrier(TorchFunctionMode):
    """Gives a jet to the result of each function that has a rule.

    The tensors themselves are ordinary, and have their ordinary graph. So one that depends on the
    points and has no jet is always noticed, whatever made it: an op without a rule, a custom
    Function, TorchScript, or a write to memory that it shares.
    """

    def __init__(self, start: Jet, differentiable: bool) -> None:
        super().__init__()
        self._start = start.value.grad_fn
        self._differentiable = differentiable
        self._context = recording_context()
        # For each tensor, its version at the time, and its jet less the value.
        self._jets: Any = WeakIdKeyDictionary()
        self.constant: set[Node] = set()  # Nodes that are known not to lead to the points.
        self._gave_up = False
        self.ran_without_graph = False
        self._keep(start.value, start)

    def _keep(self, tensor: Tensor, jet: Jet) -> None:
        slopes, curvature = (
            t if t is None or t.dtype == tensor.dtype else t.to(tensor.dtype) for t in jet[1:3]
        )
        self._jets[tensor] = version_of(tensor), slopes, curvature, jet.points, jet.run

    def jet_of(self, operand: Any) -> Any:
        """The jet of a tensor that depends on the points. Anything else is returned as it is."""
        if type(operand) in (list, tuple):
            return type(operand)(map(self.jet_of, operand))
        # Not `grad_fn`: reading that for every op would leave a graph too deep to free.
        if not isinstance(operand, Tensor) or operand.is_leaf:
            return operand
        version, *rest = self._jets.get(operand, (None,))
        if version == version_of(operand):
            return Jet(operand, *rest)
        below = set(walk([cast(Node, operand.grad_fn)], stop_at=self.constant.__contains__))
        if self._start in below:
            self._gave_up = True
            raise NotCovered
        self.constant |= below
        return operand

    def __torch_function__(
        self, func: Op, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in DETACHED and any(getattr(u, "requires_grad", False) for u in args):
            raise RuntimeError(
                f"torch has no derivative of `{func.__name__}`, and takes its result for a "
                "constant. Write it in plain ops, or give it a backward in a custom Function."
            )
        self.ran_without_graph |= not torch.is_grad_enabled()
        op = OUT_OF_PLACE.get(func, func)
        has_entry = op in RULES or op in FORMULAS
        # Inside a Function, a checkpoint or a transform, extra ops would not be recorded as usual.
        if self._gave_up or not has_entry or recording_context() != self._context:
            return func(*args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name != "inplace"}
        in_place = op is not func or kwargs.get("inplace", False)
        try:
            operands = list(map(self.jet_of, args))
            named = {name: self.jet_of(value) for name, value in options.items()}
        except NotCovered:
            return func(*args, **kwargs)
        if not _has_jet([*operands, *named.values()]) or kwargs.get("out") is not None:
            return func(*args, **kwargs)

        if op in FORMULAS:
            with suppress(NotCovered, TypeError), self:
                if not in_place:
                    return FORMULAS[op](*args, **options)
            return func(*args, **kwargs)
        if in_place:  # The rule needs the values from before.
            operands = [_copy_if_alias(u, args[0]) for u in operands]
        result = func(*args, **kwargs)
        self._apply(partial(RULES[op], op, result, *operands, **named), result)
        return result

    def _apply(self, rule: Callable[[], Jet | list[Jet]], result: Any) -> None:
        tensors = result if isinstance(result, tuple | list) else [result]
        if all(
            isinstance(t, Tensor) and t.requires_grad and t.is_floating_point() and t.numel()
            for t in tensors
        ):
            with suppress(NotCovered, TypeError), torch.set_grad_enabled(self._differentiable):
                jets = rule()
                for tensor, jet in zip(
                    tensors, [jets] if isinstance(jets, Jet) else jets, strict=True
                ):
                    self._keep(tensor, jet)


def _has_jet(operand: object) -> bool:
    if isinstance(operand, Jet):
        return True
    return isinstance(operand, list | tuple) and any(map(_has_jet, operand))


def _copy_if_alias(operand: Any, target: Tensor) -> Any:
    if isinstance(operand, Jet):
        return operand._replace(value=_copy_if_alias(operand.value, target))
    is_alias = isinstance(operand, Tensor) and private.share_memory(operand, target)
    return operand.clone() if is_alias else operand


@interruptible
def _carried(
    f: Callable[[Tensor], Tensor], points: Tensor, columns: list[int], differentiable: bool
) -> tuple[Tensor, Jet | None]:
    """`f(points)`, and its jet if the rules reach it and show that the points stay apart."""
    count, width = points.shape
    if count < 2:  # No size or stride would tell which dimension numbers the points.
        return f(points.clone()), None
    basis = torch.eye(width, dtype=points.dtype, device=points.device)
    slopes = torch.stack([basis[column] for column in columns])[:, None].expand(-1, count, -1)
    start = Jet(points.clone(), slopes, None, count, width)  # `f` may change its argument.
    carrier = _Carrier(start, differentiable)

    with Undo() as undo, carrier:
        undo.later(keep_freeable, carrier.constant)
        y = f(start.value)
    if carrier.ran_without_graph and isinstance(y, Tensor) and not y.requires_grad:
        raise RuntimeError(
            "`f` computes its result under torch.no_grad or inference_mode, which hides its "
            "derivatives. Put that around the call of forward_laplacian instead."
        )
    with suppress(NotCovered):
        if isinstance(jet := carrier.jet_of(y), Jet) and jet.run * count == y.numel():
            return y, jet if _is_finite(jet) else None
    return y, None


def _is_finite(jet: Jet) -> bool:
    """Whether the rules met no infinite slope, as `sqrt` has behind a `relu` that is off.

    A jet's zero does not show whether an op selected it, which makes the product 0, or whether the
    product has another limit, as in `(x**4).sqrt()`. Backward passes meet the selection last.
    """
    parts = [t.detach() for t in (jet.slopes, jet.laplacian) if t is not None]
    sums = [t.sum(dtype=torch.promote_types(t.dtype, torch.float32)) for t in parts]
    return jet.value.is_meta or bool(torch.stack(sums).isfinite().all())


def forward_laplacian(
    f: Callable[[Tensor], Tensor], x: Tensor, *, dims: Dims = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `f(x)` with its Jacobian and its Laplacian at every point, from one call of `f`.

    Common ops carry the derivatives forward with the value, for all fields at once. If `f` has
    another op, or meets an infinite slope, they come from backward passes instead, as in `jacobian`
    and `laplacian`. Unless grad mode is off, the results are differentiable: by the parameters, and
    by `x` if it requires grad.

    Args:
        f: A function or module from `[N, d]` to `[N, k]` that treats each point by itself. It may
            return any other shape `[N, ...]`, which then takes the place of `[N, k]` below.
        x: The points, `[N, d]`. They need not require grad.
        dims: The columns of `x` to differentiate by, in order; by default, all.

    Returns:
        The value `[N, k]`, the Jacobian `[N, k, len(dims)]` and the Laplacian `[N, k]`.

    Raises:
        RuntimeError: If `f` mixes points, or has an op without a second derivative.

    Warns:
        DisconnectedGradientWarning: If the result of `f` has a graph without its argument in it.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function or a module, got {type(f).__name__}")
    check_coordinates(x)
    if not x.is_floating_point():
        raise TypeError(f"`x` must be floating-point, got {x.dtype}")
    if x.ndim != 2:
        raise ValueError(f"`x` must have shape [N, d], got {tuple(x.shape)}; reshape it")
    columns = columns_of(dims, x.shape[1])
    differentiable = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with recording():
        tracked = differentiable and x.requires_grad
        points = x.view_as(x) if tracked else x.detach().clone().requires_grad_()
        y, jet = _carried(f, points, columns, differentiable)
        if not isinstance(y, Tensor):
            raise TypeError(f"`f` must return a Tensor, got {type(y).__name__}")
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"`f` must return one value per point, shape [{len(x)}, k], got {tuple(y.shape)}"
            )
        if jet is not None:
            slopes, curvature = jet.slopes.movedim(0, -1), jet.laplacian
            if curvature is None:  # A sum of no elements gives the zeros a graph.
                curvature = y[..., None][..., :0].sum(-1)
        else:
            refuse_mixing(Pullback([y], [points]), y, y.shape[:1])
            options: dict[str, Any] = {"dims": columns, "create_graph": differentiable}
            slopes = jacobian(y, points, **options)
            curvature = laplacian(y, points, **options).view(y.shape)
    results = y, slopes.contiguous(), curvature.contiguous()
    return results if differentiable else (y.detach(), results[1].detach(), results[2].detach())
