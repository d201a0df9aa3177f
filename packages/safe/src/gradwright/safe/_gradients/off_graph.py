"""Catch Python code in a backward pass that computes part of a gradient off the graph.

Such a gradient is right, but torch takes the part for a constant, so its derivative lacks terms.
For y = x³, a backward that returns `g * 3 * x.detach() ** 2` makes the second derivative 0.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntFlag, auto
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from .._shared import torch_private as private
from .._shared.graph import hides_op, is_custom, is_rule, keep_grads, op_name, walk
from .._shared.nests import leaves
from .._shared.ops.formulas import Gradients
from .._shared.undo import Undo
from .stored import Stored, is_inexact, is_tracked
from .unseen import lacks_terms

_LEAVE_TORCH = {"item", "tolist", "numpy", "__array__", "__float__", "__complex__", "__dlpack__"}
_LOCALLY_CONSTANT = {
    *("sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside"),
    *("new", "new_zeros", "new_ones", "new_empty", "new_full"),
}
_READ_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}

_NO_GRAPH = (
    "`{op}` has no second derivative: its backward is once_differentiable, leaves torch or "
    "detaches a value, and the result would silently lack its terms. Write that backward with "
    "torch ops on the saved inputs and outputs, returning None for a gradient that is zero."
)
_STORED = (
    "`{op}` has no second derivative: its backward uses a value that its forward stored, which "
    "has no graph and is not shown to be constant, so the result could silently lack its terms. "
    "Save the inputs or outputs, and compute the value from them in the backward. Store a mask "
    "as bool."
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


class Fault(NamedTuple):
    """Why a gradient must not be differentiated, unless a check that can wait clears it."""

    message: str
    is_cleared: Callable[[], bool] = lambda: False


class _Mark(IntFlag):
    """What a floating-point tensor depends on. A cotangent or a constant has no mark."""

    NONE = 0
    FORWARD = auto()  # a value of the forward pass
    CUT = auto()  # something that its graph lacks
    STORED = auto()  # a value that the forward stored, and that has no graph
    # The same two, by way of another Function, whose own backward may account for them.
    HANDED_CUT = auto()
    HANDED_STORED = auto()
    UNSEEN = auto()  # a tensor that no watched call made, and that is not known to be older

    def handed_over(self) -> "_Mark":
        return _Mark(
            self & (_Mark.HANDED_CUT | _Mark.HANDED_STORED)
            | (_Mark.HANDED_CUT if self & _Mark.CUT else 0)
            | (_Mark.HANDED_STORED if self & _Mark.STORED else 0)
        )


def _is_differentiable(gradient: Tensor) -> bool:
    # once_differentiable leaves a node that raises when it runs. But that need not lead to the
    # inputs, and then a second pass skips it.
    source = gradient.grad_fn
    return gradient.requires_grad and not (source and source.name() == "torch::autograd::Error")


def _delegates(node: Node, sent: Sequence[Tensor], cotangents: Gradients) -> bool:
    """Whether the backward of `node` gave its inputs or outputs, on the graph, to a Function.

    That Function then answers for the derivative. It may well be handed work that was done off the
    graph, such as the factorisation of a matrix, and account for it in its own backward.
    """
    forward = {node, *(child for child, _ in node.next_functions if child is not None)}
    is_old = {*forward, *(c.grad_fn for c in cotangents if c is not None)}.__contains__
    made = walk([g.grad_fn for g in sent], stop_at=is_old)
    feeding = walk([other for other in made if is_custom(other)], stop_at=is_old)
    return any(child in forward for other in feeding for child, _ in other.next_functions)


def _no_graph(node: Node) -> Fault:
    return Fault(_COMPILED if private.is_compiled(node) else _NO_GRAPH.format(op=op_name(node)))


class Watch(TorchFunctionMode):
    """Follows the torch calls that custom backwards and hooks make during one pass.

    Built-in nodes make none, so they cost nothing.

    Attributes:
        faults: What was found.
        saw_calls: Whether any such code ran.
        hooked: The nodes at which a hook took a value off the graph, if only to log it.
    """

    def __init__(self, undo: Undo) -> None:
        super().__init__()
        self.faults: list[Fault] = []
        self.saw_calls = False
        self.hooked: set[Node] = set()
        self._undo = undo
        self._caller = private.running_node()
        self._dispatch_modes = private.dispatch_mode_count()  # One that is at work is not counted.
        self._grads_kept = False
        # Marks by tensor, and by the memory that an op wrote to, which all aliases share. Holding
        # the tensor keeps the key unique.
        self._marks: dict[int, tuple[Tensor, _Mark]] = {}
        self._written: dict[int, tuple[Tensor, _Mark]] = {}
        self._inside: set[Node] = set()  # The custom nodes whose backward is running.
        self._stored: dict[Node, Stored] = {}
        # For each node, the marks of what it took out of torch, and so out of sight.
        self._exported: dict[Node, _Mark] = defaultdict(lambda: _Mark.NONE)

    def follow(self, node: Node, relevant: Sequence[int]) -> None:
        """Check the gradients that the custom `node` sends along its `relevant` edges."""
        if not hides_op(node) and not private.is_compiled(node):
            self._stored[node] = Stored(node)
        self._undo.hook(node.register_prehook, partial(self._before, node))
        self._undo.hook(node.register_hook, partial(self._after, node, relevant))

    def check_hooked(self, node: Node, gradients: Gradients, *_: object) -> None:
        """Note if one of `gradients`, which have passed hooks of `node`, was cut there."""
        with private.without_overrides():
            for gradient in (g for g in gradients if g is not None):
                came_back = node in self._exported and not is_tracked(gradient)
                if came_back or self._mark_of(gradient, _Mark.NONE) & _Mark.CUT:
                    self.faults.append(Fault(_HOOK.format(op=op_name(node))))

    def _before(self, node: Node, cotangents: Gradients) -> Gradients:
        self.check_hooked(node, cotangents)
        self._exported.pop(node, None)
        self._inside.add(node)
        with private.without_overrides():
            # A copy, because a backward may change its cotangent in place, which a leaf refuses.
            cotangents = tuple(
                c if c is None or c.requires_grad else private.as_tracked(c).clone()
                for c in cotangents
            )
            self._set_marks([c for c in cotangents if c is not None], _Mark.NONE)
        return cotangents

    def _after(
        self, node: Node, relevant: Sequence[int], gradients: Gradients, cotangents: Gradients
    ) -> None:
        sent = [g for i in relevant if (g := gradients[i]) is not None]
        mark = self._exported.pop(node, _Mark.NONE)
        with private.without_overrides():
            for gradient in sent:
                mark |= self._mark_of(gradient, self._if_unseen(node, gradient))
            # A gradient is linear in the cotangent, so it must have a graph when that has one.
            is_due = not hides_op(node) and any(c is not None for c in cotangents)
            if private.is_compiled(node) or (is_due and not all(map(_is_differentiable, sent))):
                mark |= _Mark.CUT
            if mark & ~_Mark.FORWARD and _delegates(node, sent, cotangents):
                mark &= _Mark.CUT | _Mark.STORED
        self._inside.discard(node)
        if mark & _Mark.UNSEEN and self._stored[node].suspects:
            mark |= _Mark.STORED  # They may have been used out of sight.
        self._report(node, mark)
        if mark & _Mark.UNSEEN:
            saved = self._stored[node].saved
            is_cut = cache(partial(lacks_terms, node, saved, cotangents, relevant))
            self.faults.append(Fault(_no_graph(node).message, lambda: not is_cut()))
        if not self._inside:  # From here on, a cut is a hook's doing.
            self._marks.clear()
            self._written.clear()

    def _report(self, node: Node, mark: _Mark) -> None:
        if mark.handed_over() & _Mark.HANDED_CUT:
            self.faults.append(_no_graph(node))
        elif mark.handed_over():
            fault = Fault(_STORED.format(op=op_name(node)))
            if stored := self._stored.get(node):
                fault = fault._replace(is_cleared=cache(stored.is_constant))
            self.faults.append(fault)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        node, kwargs = private.running_node(), kwargs or {}
        if node is None or node is self._caller:  # `torch.autograd.grad` checks its arguments.
            return func(*args, **kwargs)
        if private.below_autograd() or private.dispatch_mode_count() < self._dispatch_modes:
            return func(*args, **kwargs)
        self.saw_calls = True
        if func in (Tensor.backward, torch.autograd.backward) and not self._grads_kept:
            self._grads_kept = True
            keep_grads(self._undo, lambda t: t.retains_grad or (t.requires_grad and t.is_leaf))
        if private.in_recomputation():
            return func(*args, **kwargs)

        name = getattr(func, "__name__", "")
        read = args[1:] if name == "new_tensor" else (args, kwargs)
        with private.without_overrides():
            operands = [*filter(is_inexact, leaves(args[0] if name in _READ_FIRST_ONLY else read))]
            versions = [(t, private.version_of(t)) for t in operands if isinstance(t, Tensor)]
            was_tracked = any(map(is_tracked, operands))
            mark = self._mark_of_operands(node, operands)
        result = func(*args, **kwargs)
        with private.without_overrides():
            written = [t for t, version in versions if private.version_of(t) != version]
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                written, mark = [args[0]], mark | _Mark.CUT
            made = [t for t in leaves(result) if isinstance(t, Tensor) and is_inexact(t)]
            if name in _LOCALLY_CONSTANT or name.endswith("_like"):
                self._set_marks(made, _Mark.NONE)
            elif name in _LEAVE_TORCH and operands:
                self._note_export(node, mark, was_tracked)
            elif made or written:
                self._note_results(node, made, written, mark, was_tracked)
        return result

    def _mark_of_operands(self, node: Node, operands: list[Any]) -> _Mark:
        stored, mark = self._stored.get(node), _Mark.NONE
        for operand in operands:
            if is_tracked(operand):
                is_suspect = stored and any(operand is value for value in stored.suspects)
                unseen = _Mark.STORED if is_suspect else _Mark.FORWARD
            elif stored.suspects if stored else hides_op(node) and node in self._inside:
                unseen = _Mark.STORED
            else:
                unseen = _Mark.NONE
            if node in self._exported and not is_tracked(operand):
                unseen |= _Mark.CUT  # What left torch may be coming back.
            mark |= self._mark_of(operand, unseen | self._if_unseen(node, operand))
        return mark

    def _if_unseen(self, node: Node, value: Any) -> _Mark:
        stored = self._stored.get(node) if node in self._inside else None
        if stored is None or not isinstance(value, Tensor) or private.in_function_forward():
            return _Mark.NONE
        if is_rule(node):  # Its nested pass makes no call, and is followed node by node.
            return _Mark.NONE
        is_known = id(private.layers_of(value)[-1]) in self._marks or stored.was_there(value)
        return _Mark.NONE if is_known else _Mark.UNSEEN

    def _mark_of(self, value: Any, unseen: _Mark) -> _Mark:
        if not isinstance(value, Tensor):
            return unseen
        plain = private.layers_of(value)[-1]
        mark = self._marks.get(id(plain), (None, unseen))[1]
        mark |= self._written.get(private.memory_of(plain), (None, _Mark.NONE))[1]
        return mark | _Mark.CUT if mark & _Mark.FORWARD and not is_tracked(value) else mark

    def _set_marks(self, tensors: list[Tensor], mark: _Mark) -> None:
        for tensor in tensors:
            plain = private.layers_of(tensor)[-1]
            self._marks[id(plain)] = plain, mark

    def _note_export(self, node: Node, mark: _Mark, was_tracked: bool) -> None:
        if private.in_function_forward():
            if mark.handed_over():
                self._exported[node] |= mark.handed_over()
        elif node in self._inside:
            # A cotangent may only be logged. A forward value may come back as a Python number.
            lost = mark | _Mark.CUT if mark & _Mark.FORWARD else mark & ~_Mark.CUT
            self._exported[node] |= lost.handed_over()
        elif was_tracked or mark & _Mark.CUT:
            self._exported[node] |= _Mark.NONE
            self._check_hooks_of(node)

    def _note_results(
        self, node: Node, made: list[Tensor], written: list[Tensor], mark: _Mark, was_tracked: bool
    ) -> None:
        if private.in_function_forward():  # That Function answers for its own derivative.
            mark = mark.handed_over()
        elif was_tracked and not (torch.is_grad_enabled() and any(map(is_tracked, made + written))):
            mark |= _Mark.CUT
        self._set_marks(made + written, mark)
        for plain in (private.layers_of(tensor)[-1] for tensor in written):
            self._written[private.memory_of(plain)] = plain, mark
        if node not in self._inside:
            if mark & _Mark.CUT:
                self._check_hooks_of(node)
        elif hides_op(node):  # In place on a view, a Function's result is copied out of sight.
            self._report(node, mark & (_Mark.CUT | _Mark.STORED))

    def _check_hooks_of(self, node: Node) -> None:
        if node not in self.hooked:
            self.hooked.add(node)
            # A tensor's hooks run before its node's, so this one sees what they return.
            self._undo.hook(node.register_prehook, partial(self.check_hooked, node))
