"""One run of a rule's `backward` or `jvp`, and what the rule may ask during it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._shared import nests
from .._shared.nests import Placeholder
from .._shared.torch_private import backward_will_reach
from .._shared.undo import Undo, interruptible
from .._state.containers import Entry, displaced, exchange
from .._state.templates import indices_in
from .call import Call, Gradients, blame
from .gradients import check_arity, check_gradient, matched, per_output, result_entries
from .views import Views


class _Running(threading.local):
    backward: "BackwardPass | None" = None


running = _Running()


class BackwardPass:
    """Runs the rule for one call, answers its questions, and collects its gradients.

    `tensors` is the call's table. `wanted` says which of the node's inputs require a gradient.
    `node`, if given, tells which of those the running pass will use.
    """

    cotangents: Gradients = ()
    views: Views | None = None

    def __init__(
        self, call: Call, tensors: list[Any], wanted: Sequence[bool], node: Any = None
    ) -> None:
        self.call = call
        self.tensors = tensors
        self.wanted = wanted
        self.node = node
        self.collected: dict[int, Tensor | None] = {}  # None where the rule chose no gradient
        self.true_gradients: dict[int, Tensor | None] = {}

    def run(self, cotangents: Gradients) -> list[Tensor | None]:
        """Given a cotangent or None per output of the node, return a gradient per input."""
        self.cotangents = cotangents
        gradients = self.invoke(self._gradients, self._per_entry(cotangents))
        edges = zip(self.call.edges, self.wanted, strict=True)
        return [gradients.get(index) if wanted else None for index, wanted in edges]

    def invoke(self, method: Callable[[Any, Any], Any], argument: Any) -> Any:
        """Call `method(view of the rule, argument)` under the call's autocast state."""
        views = self.views = Views(self.call, self.tensors, self)
        if self.call.traced:
            return self._under_autocast(method, views.of(self.call.rule), argument)
        return self._invoke_eagerly(method, argument, views)

    @interruptible
    def _invoke_eagerly(
        self, method: Callable[[Any, Any], Any], argument: Any, views: Views
    ) -> Any:
        then, now = displaced(self.call.inner)
        with Undo() as undo:
            undo.later(self._close, views, then, now)
            undo.set(running, "backward", self)
            exchange(then, now)
            try:
                result = self._under_autocast(method, views.of(self.call.rule), argument)
            except Exception as error:
                blame(self.call, error)
                raise
            views.keep_writes()
            return result

    def _close(self, views: Views, then: list[Entry], now: list[Entry]) -> None:
        self.views = None
        exchange(now, then)
        views.close()

    def _under_autocast(self, method: Callable[[Any, Any], Any], rule: Any, argument: Any) -> Any:
        if self.call.autocast is None:
            return method(rule, argument)
        with torch.autocast(self.call.autocast[0], self.call.autocast[1]):
            return method(rule, argument)

    def _gradients(self, rule: Any, cotangents: Sequence[Any]) -> dict[int, Any]:
        gradients = self.collected
        check_arity(self.call, len(cotangents))
        self.take(rule._call_impl_backward(*cotangents))
        unset = [
            index for index in self.call.defaults if index not in gradients and self.needs(index)
        ]
        if unset and not self.call.rule.needs_true_grad:
            raise RuntimeError(
                f"{self.call.culprit()} has `needs_true_grad = False`, but set no gradient for a "
                f"parameter or keyword of shape {tuple(self.call.shapes[unset[0]])}; give it one, "
                "or None, with `set_grad_of`"
            )
        missing = [index for index in unset if index not in self.true_gradients]
        self.true_gradients.update(self._true(missing, self.cotangents))
        for index in unset:
            gradient = self.true_gradients[index]
            if gradient is not None:
                gradients[index] = gradient
        return gradients

    def _per_entry(self, cotangents: Gradients) -> Gradients:
        """The arguments of `backward`: zeros for an unused output, None for other entries."""
        if type(self.call.result) is Placeholder:
            return cotangents
        filled = list(cotangents)
        for position, (shape, dtype, device) in enumerate(self.call.output_specs):
            if filled[position] is None:
                filled[position] = torch.zeros(shape, dtype=dtype, device=device)
        self.cotangents = filled
        return [None if at is None else filled[at] for at in result_entries(self.call)]

    def take(self, returned: Any) -> None:
        """Collect the gradients that `backward` returned."""
        for index, gradient, label in matched(self.call, returned):
            self._collect(index, gradient, label)

    def _collect(self, index: int, gradient: Any, label: str) -> None:
        earlier = self.collected.get(index)
        if gradient is not None:
            check_gradient(self.call, index, gradient, label)
            earlier = gradient if earlier is None else earlier + gradient
        self.collected[index] = earlier

    def needs(self, index: int) -> bool:
        if index not in self.call.edges:
            return False
        position = self.call.edges.index(index)
        if not self.wanted[position]:
            return False
        return self.node is None or backward_will_reach(self.node.next_functions[position][0])

    def needs_input_grad(self) -> tuple[bool, ...]:
        return tuple(
            any(self.needs(index) for index in indices_in(arg)) for arg in self.call.inputs
        )

    def index_of(self, tensor: Tensor) -> int | None:
        # From the end, so that a parameter that is also an argument counts as the parameter.
        for index in reversed(self.call.edges):
            if self.tensors[index] is tensor:
                return index
        return None

    def set_grad_of(self, tensor: Tensor | None, grad: Tensor | None) -> Tensor | None:
        # None leaves the true gradient in place, where there is one.
        if tensor is None or (grad is None and self.call.rule.needs_true_grad):
            return None
        index = self.index_of(tensor)
        if index is not None:
            self._collect(index, grad, "the tensor passed to `set_grad_of`")
            return self.collected[index]
        if tensor.requires_grad and grad is not None:
            raise RuntimeError(
                f"{self.call.culprit()} called `set_grad_of` on a tensor of shape "
                f"{tuple(tensor.shape)} that its node cannot reach; pass an argument of the call, "
                "or a parameter read from `self`"
            )
        return None

    def vjp(self, given: Sequence[Any]) -> Any:
        call = self.call
        self.require("vjp")
        cotangents = per_output(call, given, "cotangents to `vjp`")
        inputs = indices = indices_in(call.inputs)
        own = self.cotangents  # given those, one nested pass serves the parameters too
        is_own = len(own) > 0 and all(a is b for a, b in zip(cotangents, own, strict=True))
        if is_own:
            others = [i for i in call.defaults if i not in self.collected and i not in inputs]
            indices = inputs + others
        gradients = self._true([index for index in indices if self.needs(index)], cotangents)
        if is_own:
            self.true_gradients.update({i: g for i, g in gradients.items() if i in call.defaults})
        table: list[Tensor | None] = [None] * call.size
        like = next((cotangent for cotangent in cotangents if cotangent is not None), None)
        for index in inputs:
            if index in gradients and like is not None:
                gradient = gradients[index]
                table[index] = _zeros(like, call.shapes[index]) if gradient is None else gradient
        nested = [nests.fill(arg, table) if indices_in(arg) else None for arg in call.inputs]
        return nested[0] if len(nested) == 1 else tuple(nested)

    def _true(self, indices: list[int], cotangents: Gradients) -> dict[int, Tensor | None]:
        if not indices or self.call.true_vjp is None:
            return dict.fromkeys(indices)
        return dict(
            zip(indices, self.call.true_vjp(self.tensors, indices, cotangents), strict=True)
        )

    def require(self, kind: str) -> None:
        if kind == "vjp" and not self.call.rule.needs_true_grad:
            raise RuntimeError(f"{self.call.culprit()} used `vjp`; set `needs_true_grad = True`")
        if kind not in self.call.saves:
            raise RuntimeError(
                f"{self.call.culprit()} used `{kind}`, which was not kept for it; add {kind!r} to "
                f"its class attribute `saves`, now {self.call.saves}"
            )

    def read(self, name: str) -> Any:
        """The value of `inputs`, `outputs`, `kwargs` or `needs_input_grad`."""
        call = self.call
        if name == "needs_input_grad":
            return self.needs_input_grad()
        if name == "kwargs":
            if indices_in(call.kwargs):
                self.require("inputs")
            return dict(nests.fill(call.kwargs, self.tensors) or {})
        if name == "outputs":
            self.require(name)
            return nests.fill(call.result, self.tensors)
        args = self.positional()
        return args[0] if len(args) == 1 else args or None

    def operands(self) -> list[Any]:
        """The arguments that `backward` returns gradients for."""
        self.require("inputs")
        return [nests.fill(arg, self.tensors) for arg in self.call.inputs]

    def positional(self) -> list[Any]:
        self.require("inputs")
        return [nests.fill(arg, self.tensors) for arg in self.call.args]


def pass_of(owner: object) -> BackwardPass | None:
    """The running backward pass, if `owner` is its rule or layer, or a view of one."""
    found: BackwardPass | None = owner.__dict__.get("_pass")
    if found is not None or is_dynamo_compiling():
        return found
    found = running.backward
    return found if found and (owner is found.call.rule or owner is found.call.layer) else None


class PerCall:
    """An attribute that has a value only inside `backward`. An instance may set its own."""

    def __set_name__(self, kind: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is None:
            return self
        found = pass_of(owner)
        if found is None:
            raise AttributeError(f"`{self.name}` has a value only inside `backward`")
        return found.read(self.name)


def _zeros(cotangent: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of an unused input. Without a graph it would look like one that was detached."""
    zeros = cotangent.new_zeros(shape)
    has_graph = torch.is_grad_enabled() and cotangent.layout is torch.strided
    return zeros + cotangent[None][:0].sum() if has_graph else zeros
