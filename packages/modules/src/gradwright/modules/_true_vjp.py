"""Three ways to the gradient that a layer would have without its rule.

In ordinary autograd and under `torch.compile`, forward runs on aliases of the tensors to be
differentiated, and a nested pass runs from its outputs to those aliases. The aliases keep that
pass from firing the tensors' hooks, or from running on into an earlier call of the same layer.
Under `torch.func` there may be no graph to keep, so forward runs again.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from . import _nests
from ._call import Gradients
from ._state import Place, survey
from ._substitution import Substitution
from ._torch_private import BUFFERS, func_levels, outside_vmaps, traceable_grad


def alias(tensor: Tensor) -> Tensor:
    """The same values with a graph node of their own."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    aliased: Tensor = torch.ops.aten.alias.default(tensor)
    return aliased


def stand_in(tensor: Tensor) -> Tensor:
    """An alias that also shares the tensor's Python attributes."""
    aliased = (
        tensor[...] if type(tensor) is Tensor and tensor.layout is torch.strided else alias(tensor)
    )
    aliased.__dict__ = tensor.__dict__
    return aliased


class KeptGraph:
    """Differentiates the graph that forward built. It holds edges, so it keeps no output alive."""

    def __init__(self, outputs: Sequence[Tensor], sources: dict[int, Any], device: str) -> None:
        self.roots = [get_gradient_edge(y) if y.requires_grad else None for y in outputs]
        self.sources = sources
        self.device = device

    def __call__(self, tensors: Gradients, slots: list[int], cotangents: Gradients) -> Gradients:
        pairs = [
            (root, cotangent)
            for root, cotangent in zip(self.roots, cotangents, strict=True)
            if root is not None and cotangent is not None
        ]
        if not pairs:
            return [None] * len(slots)
        roots, given = zip(*pairs, strict=True)
        has_autocast = torch.amp.is_autocast_available(self.device)
        with torch.autocast(self.device, enabled=False) if has_autocast else nullcontext():
            return torch.autograd.grad(
                roots,
                [self.sources[slot] for slot in slots],
                given,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )


class TracedGraph:
    """Differentiates the graph that forward built, while Dynamo traces backward."""

    def __init__(self, outputs: Sequence[Tensor], sources: dict[int, Tensor]) -> None:
        self.outputs = outputs
        self.sources = sources

    def __call__(self, tensors: Gradients, slots: list[int], cotangents: Gradients) -> Gradients:
        roots, given = [], []
        for output, cotangent in zip(self.outputs, cotangents, strict=True):
            if output.requires_grad and cotangent is not None:
                roots.append(output)
                given.append(cotangent)
        if not roots:
            return [None] * len(slots)
        return traceable_grad(roots, [self.sources[slot] for slot in slots], given)


class Replay:
    """Runs forward again from the state and the random numbers that it started with."""

    def __init__(
        self,
        forward: Callable[..., Any],
        arguments: Any,
        owners: list[Any],
        places: list[tuple[Place, int]],
        device: torch.device,
    ) -> None:
        self.forward = forward
        self.arguments = arguments
        self.owners = owners
        self.places = places
        self.device = device
        self.random_state = _random_state(device)
        self.settings: list[tuple[Place, Any]] = []
        self.culprit = ""
        self.first = 0  # the first slot of the result
        self.outputs: list[int] = []  # which of the result's tensors are differentiable

    def __call__(self, tensors: Gradients, slots: list[int], cotangents: Gradients) -> Gradients:
        given = {self.outputs[i]: g for i, g in enumerate(cotangents) if g is not None}
        if not given:
            return [None] * len(slots)

        def run(*varied: Tensor) -> list[Tensor]:
            table = list(tensors)
            for slot, tensor in zip(slots, varied, strict=True):
                table[slot] = tensor
            outputs: list[Tensor] = []
            _nests.extract(self.run(table), outputs)
            return [outputs[index].clone() for index in given]  # one may be a saved tensor itself

        with outside_vmaps(tensors):  # that of `jacrev` would refuse a dropout
            again, pull_back = torch.func.vjp(run, *(tensors[slot] for slot in slots))[:2]
        for index, output in zip(given, again, strict=True):
            if _differs(output, tensors[self.first + index]):
                raise RuntimeError(
                    f"under torch.func, {self.culprit} runs forward again for its true gradient, "
                    "and got another result; keep what forward reads in arguments, buffers or "
                    "plain attributes, and draw from torch's global random generator"
                )
        gradients: Gradients = pull_back(list(given.values()))
        return gradients

    def run(self, table: list[Any]) -> Any:
        """What forward returns for the tensors of `table`."""
        # Forward may change its arguments and buffers in place.
        for slot in _nests.slots(self.arguments) + [s for p, s in self.places if p[1] == BUFFERS]:
            table[slot] = table[slot].clone()
        args, kwargs = _nests.fill(self.arguments, table)
        now = survey(self.owners, traced=False)
        random_state = _random_state(self.device)
        substitution = Substitution()
        try:
            for place, slot in self.places:
                substitution.put(place, table[slot])
            _assign(self.settings)
            _set_random_state(self.device, self.random_state)
            return self.forward(*args, **kwargs)
        finally:
            _set_random_state(self.device, random_state)
            substitution.undo(keep_writes=False)
            _assign(now)


def _differs(output: Tensor, earlier: Any) -> bool:
    """Whether two results are further apart than kernels that sum in any order can be."""
    if output.numel() == 0 or output.layout is not torch.strided:
        return False
    output, earlier = output.detach(), earlier.detach()
    scale = earlier.abs().nan_to_num(0, 0).max()
    apart = (output - earlier).abs() > scale * torch.finfo(scale.dtype).eps ** 0.5
    apart = func_levels(apart)[-1]  # of every example, under `vmap`
    return type(apart) is Tensor and not apart.is_meta and bool(apart.any())


def _assign(values: list[tuple[Place, Any]]) -> None:
    for (owner, store, name), value in values:
        if store == "attribute":
            owner.__dict__[name] = value


def _random_state(device: torch.device) -> list[Tensor]:
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _set_random_state(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)
