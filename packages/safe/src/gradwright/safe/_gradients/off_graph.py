"""Catch Python code in a backward pass that computes part of a gradient off the graph.

Such a gradient is right, but torch takes the part for a constant, so its derivative lacks terms.
For y = x³, a backward that returns `g * 3 * x.detach() ** 2` makes the second derivative 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from ._cleanup import Changes
from ._faulty import Gradients
from ._graph import hides_op, is_custom, notes_on, op_name, walk
from ._torch_private import (
    in_function_forward,
    leaves_of,
    pop_mode,
    private_values,
    results_of,
    running_node,
    without_overrides,
)

# What is known about a floating-point tensor, as bits. A cotangent or a constant has neither.
_FROM_FORWARD = 1  # It depends on a value of the forward pass.
_CUT = 2  # Its graph lacks something that it depends on.

# What once_differentiable and torch.compile put behind a gradient. These nodes raise when they run,
# but need not lead to the inputs, and then a second pass skips them.
_DEAD_ENDS = ("torch::autograd::Error", "CompiledFunctionBackwardBackward")
_LEAVE_TORCH = {"item", "tolist", "numpy", "__array__", "__float__", "__complex__", "__dlpack__"}
_LOCALLY_CONSTANT = {
    *("sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside", "zero_"),
    *("new", "new_zeros", "new_ones", "new_empty", "new_full"),
}
_READ_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}

_STORED_NOTE = "gradwright.safe.stored"

_NO_GRAPH = (
    "`{op}` has no second derivative: its backward is once_differentiable, leaves torch or "
    "detaches a value, and the result would silently lack its terms. Write that backward with "
    "torch ops on the saved inputs and outputs, returning None for a gradient that is zero."
)
_STORED = (
    "`{op}` {verdict} second derivative: its backward uses a value that its forward stored, which "
    "has no graph, so the result would silently lack its terms. Save the inputs or outputs, and "
    "compute the value from them in the backward. Store a mask as bool, and keep a reference of "
    "your own to a true constant."
)
_COMPILED = (
    "torch.compile has no second derivative (double backward), and the result would silently lack "
    "its terms. Call the model without compiling it."
)
_HOOK = (
    "there is no second derivative: a hook at `{op}` returns a gradient that is detached, or "
    "computed from detached values, and the result would silently lack its terms. Return None or a "
    "function of the hook's argument."
)


@dataclass(frozen=True)
class Fault:
    """Why a gradient must not be differentiated. One that is not `certain` is only a warning."""

    message: str
    certain: bool = True


def _is_inexact(value: object) -> bool:
    """Whether `value` is a floating-point or complex tensor or array."""
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")


def _stored_fault(node: Node) -> Fault | None:
    """What it would mean if the backward of `node` used a value that is not on the graph."""
    if hides_op(node):
        return Fault(_STORED.format(op=op_name(node), verdict="may have a wrong"), certain=False)
    stored = [
        value
        for value in private_values(node)
        if _is_inexact(value) and not getattr(value, "requires_grad", False)
    ]
    if not stored:
        return None
    # A constant argument that nobody else holds looks the same as a value that forward computed.
    # But a Function that returns one number, a loss, most likely stored its own gradient.
    is_loss = not results_of(node)[0].shape
    may_be_argument = not is_loss and any(child is None for child, _ in node.next_functions)
    certain = not may_be_argument and not all(map(_is_mask, stored))
    verdict = "has no" if certain else "may have a wrong"
    return Fault(_STORED.format(op=op_name(node), verdict=verdict), certain)


def _is_mask(value: Any) -> bool:
    return bool(((value == 0) | (value == 1)).all())


def _is_differentiable(gradient: Tensor) -> bool:
    source = gradient.grad_fn
    return gradient.requires_grad and not (source and source.name() in _DEAD_ENDS)


def _delegates(node: Node, sent: Sequence[Tensor], cotangents: Gradients) -> bool:
    """Whether the backward of `node` gave its inputs or outputs, on the graph, to a Function.

    That Function then answers for the derivative. It may well be handed work that was done off the
    graph, such as the factorisation of a matrix, and account for it in its own backward.
    """
    forward = {node, *(child for child, _ in node.next_functions if child is not None)}
    is_old = {*forward, *(c.grad_fn for c in cotangents if c is not None)}.__contains__
    made = list(walk((g.grad_fn for g in sent if g.grad_fn is not None), stop_at=is_old))
    feeding = list(walk(filter(is_custom, made), stop_at=is_old))
    return any(child in forward for other in feeding for child, _ in other.next_functions)


def _tracked(cotangents: Gradients) -> Gradients:
    # A copy, because a backward may change its cotangent in place, which a leaf would refuse.
    return tuple(
        c if c is None or c.requires_grad else c.detach().requires_grad_().clone()
        for c in cotangents
    )


class Watch(TorchFunctionMode):
    """Follows the torch calls that custom backwards and hooks make during one pass.

    Built-in nodes make none, so they cost nothing. `faults` lists what was found, and `saw_calls`
    says whether any such code ran.
    """

    def __init__(self, changes: Changes) -> None:
        super().__init__()
        self.faults: list[Fault] = []
        self.saw_calls = False
        self._changes = changes
        self._caller = running_node()
        self._grads_protected = False
        self._marks: dict[int, tuple[Tensor, int]] = {}  # Holding a tensor keeps its id unique.
        self._inside: set[Node | None] = set()  # The custom nodes whose backward is running.
        # For a custom node that may bring in values from outside the graph, what that would mean.
        self._outside: dict[Node | None, Fault] = {}
        self._left_torch: dict[Node, Fault] = {}  # Those that took a forward value out of torch.
        self._hooked: set[Node] = set()
        changes.undo.append(partial(pop_mode, self))

    def follow(self, node: Node, relevant: Sequence[int]) -> None:
        """Check the gradients that the custom `node` sends along its `relevant` edges."""
        notes = notes_on(node)
        if _STORED_NOTE not in notes:  # After a pass, its graph refers to the stored values too.
            notes[_STORED_NOTE] = _stored_fault(node)
        if fault := notes[_STORED_NOTE]:
            self._outside[node] = fault
        self._changes.hook(node.register_prehook, partial(self._before, node))
        self._changes.hook(node.register_hook, partial(self._after, node, relevant))

    def check_hooked(self, name: str, gradients: Gradients) -> None:
        """Note if one of `gradients`, which have passed the hooks at `name`, was cut there."""
        if any(map(self._is_cut, gradients)):
            self.faults.append(Fault(_HOOK.format(op=name)))

    def _is_cut(self, tensor: Tensor | None) -> bool:
        return bool(self._marks.get(id(tensor), (None, 0))[1] & _CUT)

    def _before(self, node: Node, cotangents: Gradients) -> Gradients:
        with without_overrides():
            self.check_hooked(op_name(node), cotangents)
            cotangents = _tracked(cotangents)
        self._marks.update((id(c), (c, 0)) for c in cotangents if c is not None)
        self._inside.add(node)
        return cotangents

    def _after(
        self, node: Node, relevant: Sequence[int], gradients: Gradients, cotangents: Gradients
    ) -> None:
        self._inside.discard(node)
        sent = [g for i in relevant if (g := gradients[i]) is not None]
        fault = self._left_torch.pop(node, None)
        if any(map(self._is_cut, sent)):
            fault = fault or self._outside.get(node) or self._no_graph(node)
        with without_overrides():
            # A gradient is linear in the cotangent, so it must have a graph when that has one.
            is_due = not hides_op(node) and any(c is not None for c in cotangents)
            if is_due and not all(map(_is_differentiable, sent)):
                self.faults.append(self._no_graph(node))
            elif fault and not _delegates(node, sent, cotangents):
                self.faults.append(fault)
        for gradient in gradients:
            self._marks.pop(id(gradient), None)  # From here on, a cut is a hook's doing.

    def _no_graph(self, node: Node) -> Fault:
        op = op_name(node)
        return Fault(_COMPILED if op == "CompiledFunction" else _NO_GRAPH.format(op=op))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        node = running_node()
        if node is None or node is self._caller:  # `torch.autograd.grad` checks its arguments.
            return func(*args, **(kwargs or {}))
        self.saw_calls = True
        if func in (Tensor.backward, torch.autograd.backward) and not self._grads_protected:
            self._grads_protected = True
            self._changes.protect_grads(leaves=True)
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name not in _LOCALLY_CONSTANT and not name.endswith("_like"):
            read = args[1:] if name == "new_tensor" else (args, kwargs)
            operands = leaves_of(args[0] if name in _READ_FIRST_ONLY else read)
            results = leaves_of(args[0] if name == "__setitem__" else result)
            with without_overrides():
                self._record(node, name, list(filter(_is_inexact, operands)), results)
        return result

    def _record(self, node: Node, name: str, operands: list[Any], results: list[Any]) -> None:
        # A Function that the backward applies answers for its own derivative.
        checked = not in_function_forward()
        from_outside = _FROM_FORWARD | _CUT if checked and node in self._outside else 0
        tracked = [getattr(operand, "requires_grad", False) for operand in operands]
        mark = 0
        for operand, is_tracked in zip(operands, tracked, strict=True):
            unseen = _FROM_FORWARD if is_tracked else from_outside
            mark |= self._marks.get(id(operand), (None, unseen))[1]

        if checked and name in _LEAVE_TORCH and node in self._inside:
            if mark & _FROM_FORWARD:
                was_stored = mark & _CUT and self._outside.get(node)
                self._left_torch.setdefault(node, was_stored or self._no_graph(node))
            elif operands:  # A cotangent may only be logged, or it may come back as an array.
                self._outside.setdefault(node, self._no_graph(node))
        tensors = [t for t in results if isinstance(t, Tensor) and _is_inexact(t)]
        recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if cuts := checked and tensors and any(tracked) and not recorded:
            mark |= _CUT
        if checked or mark & _CUT:
            self._marks.update((id(t), (t, mark)) for t in tensors)

        if tensors and mark & _CUT:
            if node in self._inside:
                # A Function that works in place on a view has its result copied out of sight.
                if hides_op(node):
                    self.faults.append(self._no_graph(node) if cuts else self._outside[node])
            elif node not in self._hooked:
                # A tensor's hooks run before its node's, so this one sees what they return.
                self._hooked.add(node)
                self._changes.hook(node.register_prehook, partial(self.check_hooked, op_name(node)))
