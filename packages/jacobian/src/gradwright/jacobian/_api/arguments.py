"""Checks on what callers pass, all made before anything is computed or written."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor, nn

from .._graph.graph import Graph
from .._shared import fsdp_private
from ..aggregation._names import Names

Tensors = Tensor | Iterable[Tensor | nn.Module] | Mapping[str, Tensor | nn.Module] | nn.Module
"""A dict stands for its values, and a module for its parameters."""

Losses = Tensor | Sequence[Tensor] | Mapping[str, Tensor | None]


class NoGradientError(RuntimeError, ValueError):
    """A tensor is outside autograd. torch calls that a RuntimeError, and TorchJD a ValueError."""


def tensor_list(value: Tensors, name: str, *, modules: bool = True) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, nn.Module) and not isinstance(value, nn.ParameterList):
        if not modules:
            raise TypeError(f"`{name}` must be tensors that a model computed, but is a module.")
        return list(value.parameters())
    if not isinstance(value, Iterable):
        raise TypeError(
            f"`{name}` must be a tensor or an iterable of tensors, but is {type(value).__name__}."
        )
    tensors = []
    for at, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(entry, Tensor):
            tensors.append(entry)
        elif modules and isinstance(entry, nn.Module):
            tensors += entry.parameters()
        elif isinstance(entry, map):  # GradScaler takes a dict for the characters of its keys.
            raise TypeError(
                f"`{name}[{at!r}]` must be a tensor, but is a map, as `scaler.scale` makes of a "
                "dict. Scale each entry: `{name: scaler.scale(loss) for name, loss in ...}`."
            )
        else:
            raise TypeError(f"`{name}[{at!r}]` must be a tensor, but is {type(entry).__name__}.")
    return tensors


def named_losses(value: Losses, name: str) -> tuple[list[Tensor], Names | None]:
    """Return the losses that are present, and their names if they have any."""
    if not isinstance(value, Mapping):
        return tensor_list(value, name, modules=False), None
    if not all(isinstance(key, str) for key in value):
        raise ValueError(f"The keys of `{name}` must be strings, but are {list(value)}.")
    present = {key: loss for key, loss in value.items() if loss is not None}
    for key, loss in zip(present, tensor_list(present, name, modules=False), strict=True):
        if loss.numel() != 1:
            raise ValueError(
                f"`{name}[{key!r}]` must be one number, or None if it is absent, but has shape "
                f"{tuple(loss.shape)}. Reduce it, or give each element a name."
            )
        if not loss.requires_grad:
            raise NoGradientError(
                f"`{name}[{key!r}]` must require grad, but does not: it is a constant, is detached "
                "or was computed under no_grad. Pass None for an objective that is absent."
            )
    return list(present.values()), Names(tuple(value), tuple(present))


def unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def trainable(value: Tensors, name: str) -> list[Tensor]:
    """Return the tensors that are not frozen, each once."""
    return unique(tensor for tensor in tensor_list(value, name) if tensor.requires_grad)


def checked_outputs(value: Tensors, name: str, *, real: bool = True) -> list[Tensor]:
    outputs = tensor_list(value, name, modules=False)
    if torch.is_inference_mode_enabled():
        raise RuntimeError(f"`{name}` cannot be differentiated inside torch.inference_mode().")
    refuse_mps(outputs)
    if not outputs:
        raise ValueError(f"`{name}` must hold at least one tensor, but is empty.")
    if len(unique(outputs)) < len(outputs):
        raise ValueError(f"`{name}` must hold each tensor once, but repeats one.")
    for at, output in enumerate(outputs):
        if not output.requires_grad:
            raise NoGradientError(
                f"`{name}[{at}]` must require grad, but does not: it is detached, was computed "
                "under no_grad, or depends on frozen tensors only."
            )
        if real and output.is_complex():
            raise ValueError(
                f"`{name}[{at}]` must be real, but is {output.dtype}. Use torch.view_as_real."
            )
    return outputs


def checked_cotangents(
    value: Tensors, name: str, outputs: Sequence[Tensor], outputs_name: str, *, batched: bool
) -> list[Tensor]:
    """Return one cotangent for each output; if `batched`, with a leading dimension of rows."""
    cotangents = tensor_list(value, name)
    if len(cotangents) != len(outputs):
        raise ValueError(
            f"`{name}` must have the same length as `{outputs_name}`, {len(outputs)}, but has "
            f"{len(cotangents)}."
        )
    for at, (cotangent, output) in enumerate(zip(cotangents, outputs, strict=True)):
        if cotangent.ndim < batched or cotangent.shape[batched:] != output.shape:
            expected = ", ".join(["m"] * batched + [*map(str, output.shape)])
            raise ValueError(
                f"Shape mismatch: `{name}[{at}]` must have shape ({expected}) to go with "
                f"`{outputs_name}[{at}]`, but has {tuple(cotangent.shape)}."
            )
        if cotangent.is_complex() != output.is_complex():
            raise ValueError(f"`{name}[{at}]` must be {output.dtype}, but is {cotangent.dtype}.")
    if batched:
        check_same_rows(cotangents, name)
    return [c.detach().to(output) for c, output in zip(cotangents, outputs, strict=True)]


def check_same_rows(jacobians: Sequence[Tensor], name: str) -> None:
    if len(counts := {len(jacobian) for jacobian in jacobians}) > 1:
        raise ValueError(
            f"All Jacobians in `{name}` must have the same number of rows, but have "
            f"{sorted(counts)}."
        )


def parameters_or(value: Tensors | None, graph: Graph) -> list[Tensor]:
    """Return the trainable `inputs`, by default the graph's `nn.Parameter` leaves."""
    if value is None:
        leaves = graph.leaves()
        inputs = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        if not inputs:
            raise ValueError(
                "`inputs` defaults to the trainable nn.Parameter leaves of the graph, but it has "
                "none. Pass the tensors to differentiate as `inputs`."
            )
        return list(inputs)
    if not (given := trainable(value, "inputs")):
        raise ValueError(
            "`inputs` must hold a tensor that requires grad, but is empty or all frozen. Note that "
            "`model.parameters()` can be iterated only once."
        )
    return given


def refuse_mps(tensors: Iterable[Tensor]) -> None:
    if any(tensor.is_mps for tensor in tensors):
        raise RuntimeError(
            "The MPS device is not supported: Gramians are added up in float64, which it lacks. "
            "Move the model to the CPU."
        )


def refuse_fsdp(graph: Graph | None, inputs: Iterable[Tensor]) -> None:
    inputs = list(inputs)
    sharded = any(fsdp_private.is_sharded(tensor) for tensor in inputs)
    sharded = sharded or bool(fsdp_private.Fsdp2(inputs).groups)
    if sharded or (graph is not None and graph.nodes_named(fsdp_private.FSDP2)):
        raise RuntimeError(
            "This function does not support FSDP2 (fully_shard) or DTensor parameters. For FSDP2, "
            "use `aggregate_backward` or `weighted_loss` with a `group`."
        )


def check_options(method: str, chunk_size: int | None = None) -> None:
    if method not in ("auto", "loop"):
        raise ValueError(f'`method` must be "auto" or "loop", but is {method!r}.')
    if chunk_size is not None and not (isinstance(chunk_size, Integral) and chunk_size > 0):
        raise ValueError(
            f"`parallel_chunk_size` must be None or a positive integer, but is {chunk_size!r}."
        )


def check_max_memory(value: float | None) -> None:
    if value is not None and (
        isinstance(value, bool) or not (isinstance(value, Real) and value >= 0)
    ):
        raise ValueError(f"`max_memory` must be None or a number of bytes, but is {value!r}.")


def checked_loss_scale(value: float | Tensor) -> float:
    try:
        scale = float(value)
    except (TypeError, ValueError, RuntimeError):
        scale = torch.nan
    if not (math.isfinite(scale) and scale > 0):
        raise ValueError(f"`loss_scale` must be a positive finite number, but is {value!r}.")
    return scale
