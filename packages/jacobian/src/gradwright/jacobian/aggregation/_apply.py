"""Applying an aggregator to a Jacobian, showing it no more than it needs."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compute.streamed import StreamedJacobian
from .._linalg.matrix import Jacobian
from .._shared import torch_private as private
from ._base import Aggregator, ColumnAggregator, GramianAggregator, NormAggregator
from ._names import Names

AnyAggregator = Callable[[Tensor], Tensor]


class Needs(enum.Enum):
    NORMS = enum.auto()
    GRAMIAN = enum.auto()
    MATRIX = enum.auto()


class Update(NamedTuple):
    """`others` has the tensors that get a gradient although they are no inputs, each with it."""

    gradients: list[Tensor]
    weights: Tensor | None
    gramian: Tensor | None
    others: Sequence[tuple[Tensor, Tensor]] = ()


def needs(aggregator: AnyAggregator) -> Needs:
    if isinstance(aggregator, type) or not callable(aggregator):
        raise TypeError(
            "`aggregator` must be an instance such as UPGrad(), or a function from [m, n] to [n], "
            f"but is {aggregator!r}."
        )
    # A hook or an overridden method expects to be called with what it was written for.
    if isinstance(aggregator, nn.Module) and private.has_forward_hooks(aggregator):
        return Needs.MATRIX
    if isinstance(aggregator, ColumnAggregator):
        return Needs.MATRIX
    if isinstance(aggregator, GramianAggregator) and not _inherits(
        aggregator, GramianAggregator, "forward"
    ):
        return Needs.MATRIX
    if _inherits(aggregator, NormAggregator, "weights", "solve"):
        return Needs.NORMS
    return Needs.GRAMIAN if callable(getattr(aggregator, "weights", None)) else Needs.MATRIX


def works_by_column(aggregator: AnyAggregator) -> bool:
    """Tell whether `aggregator.columns` does all that calling the aggregator would."""
    return (
        isinstance(aggregator, ColumnAggregator)
        and _inherits(aggregator, ColumnAggregator, "forward")
        and not private.has_forward_hooks(aggregator)
    )


def _inherits(aggregator: AnyAggregator, base: type, *methods: str) -> bool:
    return isinstance(aggregator, base) and all(
        getattr(getattr(aggregator, name), "__func__", None) is getattr(base, name)
        for name in methods
    )


def discards_rows(aggregator: AnyAggregator) -> bool:
    return bool(getattr(aggregator, "discards_rows", False))


@contextlib.contextmanager
def naming(aggregator: AnyAggregator, names: Names | None) -> Iterator[None]:
    """Tell the aggregator, and those inside it, which objectives the rows stand for."""
    modules = aggregator.modules() if names and isinstance(aggregator, nn.Module) else ()
    told = [module for module in modules if isinstance(module, Aggregator)]
    for module in told:
        module._names = names
    try:
        yield
    finally:
        for module in told:
            del module._names


@contextlib.contextmanager
def all_or_nothing(aggregator: AnyAggregator) -> Iterator[None]:
    """Put the aggregator's state back if the step fails."""
    modules = aggregator.modules() if isinstance(aggregator, nn.Module) else ()
    holders = [held for module in modules for held in (vars(module), vars(module)[private.BUFFERS])]
    before = [dict(held) for held in holders]
    state = (value for held in before for value in held.values() if isinstance(value, Tensor))
    copies = [(tensor, tensor.detach().clone()) for tensor in state]
    try:
        yield
    except BaseException:
        for held, values in zip(holders, before, strict=True):
            held.clear()
            held.update(values)
        for tensor, copy in copies:
            tensor.data = copy
        raise


def aggregate(
    jacobian: Jacobian | StreamedJacobian,
    aggregator: AnyAggregator,
    scale: float,
    *,
    report: bool,
    combine: bool = True,
) -> Update:
    """Aggregate `jacobian / scale`, and return `scale` times the result.

    Without `combine`, the weights are all that is wanted.
    """
    need = needs(aggregator)
    # These aggregators solve on the CPU, so one wait for the device serves for all.
    to_host = not report and _inherits(aggregator, GramianAggregator, "weights")
    gramian = None
    if report or need is Needs.GRAMIAN:
        gramian = jacobian.inner_products(torch.float64, to_host=to_host).result()
        gramian = gramian if scale == 1 else gramian.div_(scale**2)
    if need is Needs.MATRIX:
        assert isinstance(jacobian, Jacobian)
        vector, weights = from_matrix(aggregator, jacobian.matrix(), scale)
        return Update(jacobian.split(vector), weights, gramian)
    if gramian is None:
        squares = jacobian.inner_products(None, to_host=True).result()
        weights = from_norms(aggregator, squares.sqrt() / scale)
    else:
        weights = from_gramian(aggregator, gramian)
    weights = weights.to(jacobian.device, non_blocking=weights.is_cpu)
    skip = discards_rows(aggregator)
    return Update(
        jacobian.combine(weights, skip_unweighted=skip) if combine else [], weights, gramian
    )


def from_matrix(
    aggregator: AnyAggregator, matrix: Tensor, scale: float
) -> tuple[Tensor, Tensor | None]:
    """Return the scaled aggregate and the weights, if any. `matrix` is overwritten."""
    width = matrix.shape[1]
    vector = _checked(aggregator(matrix if scale == 1 else matrix.div_(scale)), width, "column")
    weights = (
        getattr(aggregator, "latest_weights", None) if isinstance(aggregator, Aggregator) else None
    )
    return vector.to(matrix) * scale, weights


def from_gramian(aggregator: Any, gramian: Tensor) -> Tensor:
    return _checked(aggregator.weights(gramian), len(gramian), "row").to(gramian)


def from_norms(aggregator: AnyAggregator, norms: Tensor) -> Tensor:
    assert isinstance(aggregator, NormAggregator)
    aggregator.check_rows(len(norms))
    if not norms.isfinite().all():
        return torch.full_like(norms, torch.nan)
    return _checked(aggregator.solve_from_norms(norms.cpu()), len(norms), "row").to(norms)


def _checked(result: object, length: int, per: str) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != (length,):
        came = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
        raise ValueError(
            f"`aggregator` must return a tensor of shape ({length},), one entry for each {per} of "
            f"the Jacobian, but returned {came}."
        )
    return result
