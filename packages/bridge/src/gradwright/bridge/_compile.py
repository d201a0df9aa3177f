"""Keeping an op with declared output shapes inside a compiled graph.

Dynamo records the call without looking into it. The compiler then traces the usual nodes with
fake tensors, so every transform works as it does eagerly. Only the arithmetic of each kernel is
replaced, by a custom op that has no derivative of its own and runs the real call later.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._autograd.kernels import Layout
from ._autograd.node import untraced
from ._calls.call import Call
from ._calls.op import NodeOp, declared_outputs, ops_by_key, plain_leaves
from ._data import templates
from ._data.arrays import CPU, Like, Shape, precision_of, with_precision
from ._shared import nests
from ._shared import torch_private as private
from ._shared.nests import is_tensor

_Work = Callable[[list[Tensor]], Sequence[Tensor]]
_EXAMPLE_IDS_PER_CALL = 2**32

# A job is what one node of a compiled graph runs. It goes with its op, which it does not keep.
_jobs: dict[str, tuple[_Work, list[tuple[int, torch.dtype, torch.device]]]] = {}
_running: dict[int, Call] = {}  # each lives as long as the memory of its example ids
_numbers = itertools.count()


def obstacle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Say why a call cannot be part of a graph, or return ""."""
    if private.in_forward_mode() and not private.in_transform():
        return "compiled graphs drop the tangents of dual tensors, so use torch.func.jvp"
    leaves = plain_leaves((args, kwargs))
    if not all(leaf is None or isinstance(leaf, (Tensor, int, float, str)) for leaf in leaves):
        return "pass only tensors, numbers, strings and None, in tuples, lists and dicts"
    if any(isinstance(leaf, Tensor) and leaf.layout is not torch.strided for leaf in leaves):
        return "compiled graphs hold no sparse tensors"
    return "" if any(is_tensor(leaf) for leaf in leaves) else "it has no tensor argument"


def trace(op: NodeOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an op from code that is being compiled."""
    declared = declared_outputs(op, args, kwargs)
    outputs = _in_graph(op._key, args, kwargs, declared)
    return nests.fill(templates.flatten(declared, is_tensor)[2], outputs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(key: str, args: Any, kwargs: Any, declared: Any) -> Any:
    return untraced(_call, ops_by_key[key], args, kwargs, declared)


def _call(op: NodeOp, args: Any, kwargs: Any, declared: Any) -> tuple[Tensor, ...]:
    args, kwargs, declared = _specialize((tuple(args), kwargs, declared))
    examples, paths, template = templates.flatten(declared, is_tensor)
    inputs = templates.flatten((args, kwargs), is_tensor)[0]
    precision = precision_of(t.dtype for t in inputs)
    likes = [(t.shape, with_precision(t.dtype, precision), inputs[0].device) for t in examples]
    call = _TracedCall(op, likes) if any(map(private.is_fake, inputs)) else op._new_call()
    call.result, call.output_paths = template, paths
    outputs = call.apply(call.bind(args, kwargs))
    _check_declaration(call.name, outputs, likes)
    return tuple(outputs)


def _specialize(node: Any) -> Any:
    """Replace symbolic numbers by their values, and fx's frozen containers by plain ones."""
    if isinstance(node, dict):
        return {key: _specialize(child) for key, child in node.items()}
    if isinstance(node, (tuple, list)):
        items = [(i, _specialize(child)) for i, child in enumerate(node)]
        return nests.rebuild([] if isinstance(node, list) else node, items)
    if isinstance(node, torch.SymBool):
        return bool(node)
    if isinstance(node, torch.SymInt):
        return int(node)
    return float(node) if isinstance(node, torch.SymFloat) else node


def _check_declaration(name: str, outputs: Sequence[Tensor], declared: Sequence[Like]) -> None:
    for i, (got, (shape, dtype, _)) in enumerate(zip(outputs, declared, strict=True)):
        if got.shape != shape or got.dtype != dtype:
            raise RuntimeError(
                f"`{name}` returned {got.dtype} of shape {tuple(got.shape)} for output {i}, but "
                f"`output_shapes` declares {dtype} of shape {tuple(shape)}. A tensor in place of "
                "a shape declares a dtype too."
            )


class _TracedCall(Call):
    """Stands in for a call while the tensors are fake."""

    has_example_ids = True

    def __init__(self, op: NodeOp, output_likes: list[Like]) -> None:
        # The compiler keeps its fake graphs, and so this call, which must not keep the op.
        self.key, self.output_likes, model = op._key, output_likes, op._new_call()
        self.name, self.max_order = model.name, model.max_order
        self.guards_keywords = model.guards_keywords

    def signature(self) -> Any:
        return ops_by_key[self.key]._new_call().signature()

    def beyond_max_order(self) -> Any:
        return ops_by_key[self.key]._new_call().beyond_max_order()

    def evaluate(self, inputs: Sequence[Tensor], batch: Shape) -> Sequence[Tensor]:
        rank = len(batch)
        likes = [*self.output_likes, ((), torch.int64, CPU)]
        return self._defer(lambda real: self._start(real, rank)[1], inputs, likes, batch)

    def differentiate(self, layout: Layout, operands: Sequence[Any], batch: Shape) -> list[Tensor]:
        layout = copy.copy(layout)
        layout.conditions = None  # the compiled graph has no nodes to check them on
        rank, present = len(batch), [t is not None for t in operands]

        def work(tensors: list[Tensor]) -> Sequence[Tensor]:
            remaining = iter(tensors)
            real = [next(remaining) if flag else None for flag in present]
            call, real[-1] = self._resume(layout, real, rank)
            return call.differentiate(layout, real, tuple(tensors[0].shape[:rank]))

        likes = self.input_likes if layout.reverse else self.output_likes
        wanted = list(itertools.compress(likes, layout.wanted))
        return self._defer(work, [t for t in operands if t is not None], wanted, batch)

    def _defer(
        self, work: _Work, tensors: Sequence[Tensor], likes: Sequence[Like], batch: Shape
    ) -> list[Tensor]:
        kinds = [(len(batch) + len(shape), dtype, device) for shape, dtype, device in likes]
        # The compiler's disk cache is keyed on the graph's text, so the name spells out the kinds.
        job = f"{next(_numbers)} {self.name} {[tuple(map(str, kind)) for kind in kinds]}"
        _jobs[job] = (work, kinds)
        weakref.finalize(ops_by_key[self.key], _jobs.pop, job)
        sizes = [n for shape, _, _ in likes for n in (*batch, *shape)]
        results: list[Tensor] = _run_job(job, [t.detach() for t in tensors], sizes)
        return results

    def _start(self, inputs: Sequence[Tensor], rank: int) -> tuple[Call, list[Tensor]]:
        """Run the real forward. Return the call, and the outputs with example ids that own it."""
        call = ops_by_key[self.key]._new_call()
        args, kwargs = self.unflatten(inputs)
        call.bind(tuple(args), kwargs)
        call.input_likes = [(shape[rank:], *rest) for shape, *rest in call.input_likes]  # type: ignore[misc]
        call.result, call.output_paths = self.result, self.output_paths
        number = next(_numbers)
        call.tracked, call.has_example_ids, call.closed_over = self.tracked, True, []
        call.varied, call.differentiable = self.varied, self.tracked
        call.first_example_id = number * _EXAMPLE_IDS_PER_CALL
        *outputs, ids = call.evaluate(inputs, tuple(inputs[0].shape[:rank]))
        if any(t.requires_grad for t in call.closed_over):  # the graph has no edge to raise on
            raise RuntimeError(call.closure_message())
        call.closed_over = []
        owner = np.array(ids.numpy())
        _running[number] = call
        weakref.finalize(owner, _running.pop, number)
        return call, [*outputs, torch.from_numpy(owner)]

    def _resume(self, layout: Layout, operands: Sequence[Any], rank: int) -> tuple[Call, Tensor]:
        """Find the call that some example ids belong to."""
        point, ids = layout.split(operands)[0], operands[-1]
        if ids.numel() and (call := _running.get(int(ids.max()) // _EXAMPLE_IDS_PER_CALL)):
            return call, ids
        # The ids were copied and the original freed, by the compiler or a saved-tensor hook.
        call, (*outputs, ids) = self._start(point.inputs, rank)
        for new, old in zip(outputs, point.outputs, strict=True):
            if not torch.allclose(new, old, equal_nan=True):
                raise RuntimeError(
                    f"The compiled graph had to run `{self.name}` again for its derivative, and "
                    "got another result. Drop `output_shapes` for a function that is random."
                )
        return call, ids


@torch.library.custom_op("gradwright_bridge::run_job", mutates_args=())
def _run_job(job: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    if job not in _jobs:
        raise RuntimeError(
            f"A compiled graph needs the op `{job.split()[1]}`, which has been deleted. Keep the "
            "op for as long as the graph or its backward pass may run."
        )
    with torch.no_grad():
        results = untraced(_jobs[job][0], tensors)
    _check_declaration(job.split()[1], results, _likes(job, sizes))
    return [_fresh(result, tensors, results[:i]) for i, result in enumerate(results)]


def _fresh(tensor: Tensor, *others: Sequence[Tensor]) -> Tensor:
    """Return a contiguous, aligned tensor that shares no memory, as the compiler assumes."""
    address = tensor.untyped_storage().data_ptr()
    shared = any(t.untyped_storage().data_ptr() == address for group in others for t in group)
    if shared or tensor.data_ptr() % 16 or tensor.storage_offset() or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


@_run_job.register_fake
def _(job: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return [torch.empty(shape, dtype=dt, device=device) for shape, dt, device in _likes(job, sizes)]


def _likes(job: str, sizes: list[int]) -> list[Like]:
    remaining = iter(sizes)
    return [
        (tuple(itertools.islice(remaining, rank)), dtype, device)
        for rank, dtype, device in _jobs[job][1]
    ]
