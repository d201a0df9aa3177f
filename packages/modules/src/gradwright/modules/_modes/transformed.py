"""A ruled forward pass that takes true gradients from a second run, as under `torch.func`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._runtime.backward import BackwardPass
from .._runtime.call import Call, describe
from .._runtime.jvp import push_forward
from .._runtime.reach import UNHELD, Stops, reached, stops_at
from .._runtime.true_vjp import Replay, ReplayedGraph, random_state, stand_in
from .._runtime.views import bound_to
from .._shared import nests
from .._shared import torch_private as private
from .._state.arguments import twins_among
from .._state.owners import SETTINGS, differentiable, memo_of
from .._state.templates import indices_in
from .forward import Forward, named, refuse_stray


class TransformedForward(Forward):
    """Under `torch.func` or forward mode, where `requires_grad` does not tell what varies."""

    def varies(self, index: int) -> bool:
        return differentiable(self.tensors[index])

    def prepare(self) -> None:
        memo_of(self.rule)  # shows that the rule has run
        self.copy_arguments()
        self.replay = None
        self.initial: dict[int, Tensor] = {}
        self.stops: Stops = {}
        if self.attached:
            for index in self.sources:
                tensor = self.tensors[index]
                if index >= self.arguments and any(
                    t.requires_grad for t in private.layers_of(tensor)
                ):
                    self.used[index] = stand_in(tensor)  # to tell it from a use through a closure
            self.stops = stops_at(dict(enumerate(self.used)))
        if self.sources or (self.attached and private.in_forward_mode()):
            arguments = (self.args, self.kwargs)
            devices = [
                self.tensors[index].device for index in (*self.sources, *range(self.arguments))
            ]
            device = devices[0] if devices else torch.device("cpu")
            # A copy of the rule, which can still run forward once the rule has been removed.
            own_layer = self.layer is None or self.layer is self.rule
            forward = self.forward_of(self.rule if own_layer else bound_to(self.rule, self.layer))
            settings = [(place, value) for place, value in self.before if type(value) in SETTINGS]
            self.replay = Replay(
                forward, arguments, self.owners, self.places, settings, device, random_state(device)
            )
            self.initial = {
                s: self.tensors[s].clone() for p, s in self.places if p[1] == private.BUFFERS
            }

    def kept_index(self, tensor: Tensor) -> int:
        index = self.indices[tensor]
        is_buffer = any(s == index and place[1] == private.BUFFERS for place, s in self.places)
        if is_buffer:
            self.initial.setdefault(index, tensor.clone())
            return self.add(tensor.clone())
        return index

    def edges(self, outputs: list[Tensor]) -> list[int]:
        if self.attached:
            refuse_stray(self.rule, self.layer, reached(outputs, self.stops)[1])
            refuse_stray(self.rule, self.layer, self.stray_tangent(outputs))
        state = {index for _, template in self.values for index in indices_in(template)}
        self.needed = {*range(self.arguments), *state}
        if self.replay is not None:
            self.needed.update(range(len(self.used)))
        return [
            index for index in range(len(self.used)) if index in self.needed and self.varies(index)
        ]

    def stray_tangent(self, outputs: list[Tensor]) -> str | None:
        """Tangents leave no graph, so see if one is left when forward is given none."""
        if (
            self.replay is None
            or not private.in_forward_mode()
            or not any(map(private.has_tangent, outputs))
        ):
            return None
        table = [self.initial.get(s, self.tensors[s]).detach() for s in range(len(self.used))]
        results = nests.leaves(self.replay.run(table, twins_among(self.originals)))
        if any(differentiable(result) and private.has_tangent(result) for result in results):
            return f"a tensor that has a tangent, but {UNHELD}"
        return None

    def connect(self, edges: list[int], outputs: list[Tensor]) -> Sequence[Tensor]:
        first, true_vjp = self.first, None
        if self.replay is not None:
            positions = [index - first for index in self.outputs]
            culprit, twins = describe(self.rule, self.layer), twins_among(self.originals)
            true_vjp = ReplayedGraph(self.replay, culprit, first, positions, twins)
        call = self.record(edges, true_vjp, saved=range(len(self.tensors)))
        table = [self.initial.get(index, tensor) for index, tensor in enumerate(self.tensors)]
        for index in range(call.size):
            if index >= first:
                table[index] = table[index].detach()
            elif index not in self.needed:
                table[index] = torch.empty(0)
            elif index < self.arguments:
                table[index] = self.originals[index].clone()  # the caller's may be written back to
        ruled = named(_Node, type(self.layer).__name__).apply(call, *table)
        return [output.clone() for output in ruled]  # free to be changed in place


class _Node(Function):
    """Takes the call, then every tensor of its table, so that each transform can unwrap them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Any:
        return tuple(tensors[index].clone() for index in call.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *tensors = inputs
        for index, tensor in zip(call.outputs, output, strict=True):
            tensors[index] = tensor
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[tensors[index] for index in call.saved])
        ctx.save_for_forward(*[tensors[index] for index in call.saved])

    @staticmethod
    @private.inline_or_eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        call = ctx.call
        gradients = {}
        if any(cotangent is not None for cotangent in cotangents):
            wanted = [ctx.needs_input_grad[1 + index] for index in call.edges]
            run = BackwardPass(call, call.table(ctx.saved_tensors), wanted)
            with _naming_escapes(call):
                gradients = dict(zip(call.edges, run.run(cotangents), strict=True))
        return None, *[gradients.get(index) for index in range(call.size)]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        call = ctx.call
        # torch turns forward mode off here, so an outer `jvp` would take all this for constant.
        with private.enable_forward_mode(), _naming_escapes(call):
            saved = [private.primal(t) if differentiable(t) else t for t in ctx.saved_tensors]
            tensors = call.table(saved)
            return tuple(push_forward(call, tensors, [tangents[index] for index in call.edges]))


@contextmanager
def _naming_escapes(call: Call) -> Iterator[None]:
    """An outer transform runs the rule outside the inner ones, where their tensors are invalid."""
    try:
        yield
    except RuntimeError as error:
        if not private.is_escape(error):
            raise
        raise RuntimeError(
            f"{call.culprit()} needs a tensor that was made inside nested "
            "torch.func transforms, and is neither an argument nor held by the layer; pass it as "
            "an argument"
        ) from error
