"""Three ways to the gradient that a layer would have without its rule.

In ordinary autograd and under `torch.compile`, forward runs on aliases of the tensors to be
differentiated, and a nested pass runs from its outputs to those aliases. The aliases keep that
pass from firing the tensors' hooks, or from running on into an earlier call of the same layer.
Under `torch.func` there may be no graph to keep, so forward runs again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from .._shared import nests
from .._shared.graph import walk
from .._shared.ops.correct import correct
from .._shared.torch_private import BUFFERS, base_of, layers_of, outside_vmaps, traceable_grad
from .._shared.undo import Undo, interruptible
from .._state.owners import Place, holdings
from .._state.substitution import substituted
from .._state.templates import indices_in
from .call import Gradients
from .recomputed import SharedReads


def alias(tensor: Tensor) -> Tensor:
    """The same values with a graph node of their own."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    aliased: Tensor = torch.ops.aten.alias.default(tensor)
    return aliased


def stand_in(tensor: Tensor) -> Tensor:
    """An alias that also shares the tensor's Python attributes."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided
    aliased = tensor[...] if plain else alias(tensor)
    aliased.__dict__ = tensor.__dict__
    return aliased


def is_weight(tensor: Tensor, traced: bool) -> bool:
    """Whether `tensor` is a parameter or a view of one, such as `weight.T` or a stand-in."""
    return isinstance(tensor, nn.Parameter) or (
        not traced and isinstance(base_of(tensor), nn.Parameter)
    )


def _paired(roots: Sequence[Any], cotangents: Gradients) -> tuple[list[Any], list[Any]]:
    both = [at for at, root in enumerate(roots) if root is not None and cotangents[at] is not None]
    return [roots[at] for at in both], [cotangents[at] for at in both]


class KeptGraph:
    """Differentiates the graph that forward built. It holds edges, so it keeps no output alive."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        sources: dict[int, Any],
        reads: SharedReads | None,
        doubtful_nodes: list[Node],
    ) -> None:
        self.roots = [get_gradient_edge(y) if y.requires_grad else None for y in outputs]
        self.sources, self.reads, self.device = sources, reads, outputs[0].device.type
        # Those whose derivative torch may get wrong. Nobody else can find them behind the rule.
        self.doubtful_nodes = doubtful_nodes

    def __call__(self, tensors: Gradients, indices: list[int], cotangents: Gradients) -> Gradients:
        roots, given = _paired(self.roots, cotangents)
        own = [index for index in indices if index in self.sources]  # a twin has no edge
        if not roots or not own:
            return [None] * len(indices)
        with Undo() as undo:
            if torch.amp.is_autocast_available(self.device):
                undo.enter_context(torch.autocast(self.device, enabled=False))
            correct(self.doubtful_nodes, undo, math.inf if torch.is_grad_enabled() else 1)
            gradients = torch.autograd.grad(
                roots,
                [self.sources[index] for index in own],
                given,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        found = dict(zip(own, gradients, strict=True))
        return [found.get(index) for index in indices]


@dataclass
class TracedGraph:
    """Differentiates the graph that forward built, while Dynamo traces backward."""

    outputs: Sequence[Tensor]
    sources: dict[int, Tensor]

    def __call__(self, tensors: Gradients, indices: list[int], cotangents: Gradients) -> Gradients:
        roots, given = _paired([y if y.requires_grad else None for y in self.outputs], cotangents)
        if not roots:
            return [None] * len(indices)
        return traceable_grad(roots, [self.sources[index] for index in indices], given)


@dataclass
class Replay:
    """Runs forward again from the state and the random numbers that it started with."""

    forward: Callable[..., Any]
    arguments: Any  # templates of the positional arguments and the keywords
    owners: list[Any]
    places: list[tuple[Place, int]]
    settings: list[tuple[Place, Any]]
    device: torch.device
    random_state: list[Tensor]

    @interruptible
    def run(self, table: list[Any], twins: dict[int, int]) -> Any:
        """What forward returns for the tensors of `table`, with `twins` as one tensor."""
        # Forward may change its arguments and buffers in place.
        for index in indices_in(self.arguments) + [s for p, s in self.places if p[1] == BUFFERS]:
            table[index] = table[index].clone()
        for index, twin in twins.items():
            table[index] = table[twin]
        args, kwargs = nests.fill(self.arguments, table)
        now = holdings(self.owners, traced=False)
        random_now = random_state(self.device)
        substitutes = [(place, table[index]) for place, index in self.places]
        with Undo() as undo:
            undo.later(_set_random_state, self.device, random_now)
            undo.later(_assign, now)
            _assign(self.settings)
            _set_random_state(self.device, self.random_state)
            return substituted(
                substitutes, lambda: self.forward(*args, **kwargs), keep_writes=False
            )


@dataclass
class ReplayedGraph:
    """Differentiates a second run of forward, having checked that it repeats the first."""

    replay: Replay
    culprit: str
    first: int  # the index of the result's first tensor
    outputs: list[int]  # the positions, among the result's tensors, of the differentiable ones
    twins: dict[int, int]  # from an argument to the first one that is the same tensor

    def __call__(self, tensors: Gradients, indices: list[int], cotangents: Gradients) -> Gradients:
        given = {self.outputs[i]: g for i, g in enumerate(cotangents) if g is not None}
        if not given:
            return [None] * len(indices)

        nodes: list[Node] = []

        def run(twins: dict[int, int], *varied: Tensor) -> list[Tensor]:
            table = list(tensors)
            for index, tensor in zip(indices, varied, strict=True):
                table[index] = tensor
            outputs: list[Tensor] = []
            nests.extract(self.replay.run(table, twins), outputs)
            ends = {tensor.grad_fn for tensor in varied}
            nodes[:] = walk([outputs[at].grad_fn for at in given], ends.__contains__)
            return [outputs[at].clone() for at in given]  # one may be a saved tensor itself

        # Each place in which a tensor was passed has a gradient of its own, unless the layer
        # computes something else when it sees that they are one. Then the first has it all.
        for twins in [{}, self.twins] if self.twins else [{}]:
            varied = [tensors[index] for index in indices]
            with outside_vmaps(tensors):  # that of `jacrev` would refuse a dropout
                again, pull_back = torch.func.vjp(partial(run, twins), *varied)[:2]
            if not any(map(_differs, again, [tensors[self.first + at] for at in given])):
                with Undo() as undo:
                    correct(nodes, undo, math.inf if torch.is_grad_enabled() else 1)
                    gradients: Gradients = pull_back(list(given.values()))
                return gradients
        raise RuntimeError(
            f"{self.culprit} runs forward again for its true gradient, as it must under torch.func "
            "or if one tensor is passed twice, and got another result; keep what forward reads in "
            "arguments, buffers or plain attributes, and draw from torch's global random generator"
        )


def _differs(output: Tensor, earlier: Any) -> bool:
    """Whether two results are further apart than kernels that sum in any order can be."""
    if output.numel() == 0 or output.layout is not torch.strided:
        return False
    output, earlier = output.detach(), earlier.detach()
    scale = earlier.abs().nan_to_num(0, 0).max()
    apart = (output - earlier).abs() > scale * torch.finfo(scale.dtype).eps ** 0.5
    apart = layers_of(apart)[-1]  # of every example, under `vmap`
    return type(apart) is Tensor and not apart.is_meta and bool(apart.any())


def _assign(values: list[tuple[Place, Any]]) -> None:
    for (owner, store, name), value in values:
        if store == "attribute":
            owner.__dict__[name] = value


def random_state(device: torch.device) -> list[Tensor]:
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _set_random_state(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)
