"""Writing `.jac` and `.grad`: all of them or none."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._graph.graph import Graph
from .._shared import torch_private as private
from .._shared.graph import edge_of
from .._shared.undo import interruptible
from .arguments import tensor_list


class TensorWithJac(Tensor):
    """A tensor whose `.jac` is populated. For annotations and casts only.

    Attributes:
        jac: `[m, *self.shape]`.
    """

    jac: Tensor


@interruptible
def accumulate_jacs(params: Iterable[Tensor], jacobians: Iterable[Tensor]) -> None:
    """Add each Jacobian to its parameter's `.jac`, or make it the `.jac`, without a copy.

    Raises:
        ValueError: The lengths differ, or a parameter is not
            `requires_grad and (is_leaf or retains_grad)`.
        RuntimeError: A Jacobian is not `[m, *param.shape]`, with the `m` of the `.jac` there.
    """
    tensors, values = _paired(params, jacobians, "jacobians", "jac")
    rows: dict[int, int] = {}
    for at, (param, jacobian) in enumerate(zip(tensors, values, strict=True)):
        if jacobian.ndim == 0 or jacobian.shape[1:] != param.shape:
            raise RuntimeError(
                f"Each row of `jacobians[{at}]` must have the shape of `params[{at}]`, "
                f"{tuple(param.shape)}, but the Jacobian has shape {tuple(jacobian.shape)}."
            )
        if jacobian.device != param.device:
            raise RuntimeError(
                f"`jacobians[{at}]` must be on {param.device}, but is on {jacobian.device}."
            )
        check_rows(param, rows.setdefault(id(param), len(jacobian)), f"params[{at}]")
        if rows[id(param)] != len(jacobian):
            raise RuntimeError(
                f"`params[{at}]` is repeated, so `jacobians[{at}]` must have {rows[id(param)]} "
                f"rows as before, but has {len(jacobian)}."
            )
    _add(tensors, values, "jac")


@interruptible
def accumulate_grads(params: Iterable[Tensor], gradients: Iterable[Tensor]) -> None:
    """Add each gradient to its parameter's `.grad`, or make it the `.grad`, without a copy.

    Raises:
        ValueError: The lengths differ, or a parameter is not
            `requires_grad and (is_leaf or retains_grad)`.
        RuntimeError: A gradient's shape, dtype or device does not fit its parameter.
    """
    tensors, values = _paired(params, gradients, "gradients", "grad")
    for at, (param, gradient) in enumerate(zip(tensors, values, strict=True)):
        dtype = _grad_dtype(param) or gradient.dtype
        if param.grad is not None and torch.can_cast(gradient.dtype, param.grad.dtype):
            dtype = gradient.dtype
        if (gradient.shape, gradient.dtype, gradient.device) != (param.shape, dtype, param.device):
            raise RuntimeError(
                f"`gradients[{at}]` must have shape {tuple(param.shape)} and be {dtype} on "
                f"{param.device} to fit `params[{at}]`, but has shape {tuple(gradient.shape)} and "
                f"is {gradient.dtype} on {gradient.device}."
            )
        if gradient is param:
            raise RuntimeError(f"`gradients[{at}]` must not be `params[{at}]` itself, but is.")
    _add(tensors, values, "grad")


def accumulate_own_grads(
    params: Sequence[Tensor], gradients: Sequence[Tensor], graph: Graph | None = None
) -> None:
    """Add gradients that were made for `params`, which `check_receivers` has passed.

    The Python hooks on their accumulation run as in `.backward()`. Those in C++, DDP's, do not.
    """
    pairs = zip(params, gradients, strict=True)
    values: list[Any] = [g.to(_grad_dtype(param) or g.dtype) for param, g in pairs]
    after: dict[int, list[Callable[..., Any]]] = {}
    with torch.no_grad():
        for at, node in _hooked_accumulators(params, graph):
            before, after[at] = private.node_hooks(node)
            for hook in before:
                (values[at],) = hook((values[at],)) or (values[at],)
        given = [at for at, value in enumerate(values) if value is not None]
        _add([params[at] for at in given], [values[at] for at in given], "grad")
        for at in given:
            for hook in private.accumulation_hooks(params[at]):
                hook(params[at])
            for hook in after.get(at, ()):
                hook((), (values[at],))


def _hooked_accumulators(
    params: Sequence[Tensor], graph: Graph | None
) -> Iterator[tuple[int, Node]]:
    """Yield the positions and accumulating nodes of those `params` that may have hooks there."""
    if graph is not None and graph.native and not graph.hooked:
        return
    for at, param in enumerate(params):
        if graph is not None and (edge := graph.edge_of(param)) is not None:
            if param.is_leaf:
                yield at, graph.node(edge[0])
        elif graph is None and param.is_leaf and (found := edge_of(param)) is not None:
            yield at, found[0]


def _grad_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype that `.grad` must have, or None if any will do."""
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


def check_receivers(tensors: Iterable[Tensor], name: str, field: str) -> None:
    for at, tensor in enumerate(tensors):
        if not (tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad)):
            fault = "is not a leaf; call retain_grad()" if tensor.requires_grad else "is frozen"
            raise ValueError(
                f"To receive a .{field}, `{name}[{at}]` must satisfy `requires_grad and "
                f"(is_leaf or retains_grad)`, but it {fault}."
            )


def check_rows(tensor: Tensor, m: int, name: str) -> None:
    """Check that `m` rows can be added to the `.jac` that is there."""
    there = getattr(tensor, "jac", None)
    if there is not None and there.shape != (m, *tensor.shape):
        raise RuntimeError(
            f"`{name}` has a .jac of shape {tuple(there.shape)}, to which a Jacobian of shape "
            f"{(m, *tensor.shape)} cannot be added. Aggregate or delete that .jac first."
        )


def _paired(
    params: Iterable[Tensor], values: Iterable[Tensor], name: str, field: str
) -> tuple[list[Tensor], list[Tensor]]:
    tensors, addends = tensor_list(params, "params"), tensor_list(values, name)
    if len(tensors) != len(addends):
        raise ValueError(
            f"`{name}` must have one entry for each of the {len(tensors)} `params`, but has "
            f"{len(addends)}."
        )
    check_receivers(tensors, "params", field)
    return tensors, addends


def _add(params: Sequence[Tensor], values: Sequence[Tensor], field: str) -> None:
    present = [getattr(param, field, None) for param in params]
    # Adopted tensors can be expanded views, or share memory with each other or with an addend.
    writable = [False] * len(params)
    if any(there is not None for there in present):
        writable = _sole_owners([*present, *values])
    for param, value, in_place in zip(params, values, writable, strict=False):
        there = getattr(param, field, None)
        if there is None:
            setattr(param, field, value)
        elif in_place and torch.can_cast(value.dtype, there.dtype):
            there += value
        else:
            total = value + there if there.is_sparse else there + value
            setattr(param, field, total.to(there.dtype) if field == "grad" else total)


def _sole_owners(tensors: Sequence[Tensor | None]) -> list[bool]:
    """Tell for each tensor whether it can be written without changing an element twice."""
    sole = [False] * len(tensors)
    spans = []
    for at, tensor in enumerate(tensors):
        if tensor is None or tensor.layout != torch.strided or not tensor.numel():
            continue
        extent, sole[at] = 1, not (tensor.requires_grad or tensor.is_inference())
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            sole[at] &= size == 1 or stride >= extent
            extent += (size - 1) * stride
        spans.append((tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size(), at))
    reach, holder = 0, 0
    for start, end, at in sorted(spans):
        if start < reach:
            sole[at] = sole[holder] = False
        if end > reach:
            reach, holder = end, at
    return sole
