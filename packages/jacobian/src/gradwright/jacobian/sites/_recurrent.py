"""Fused recurrent layers and cells.

Their weights act through the gates, `x[t] @ W_ihᵀ + b_ih` and `h[t - 1] @ W_hhᵀ + b_hh`, so their
rows are those of a linear layer. A fused kernel keeps the gates' cotangents to itself. They are got
by running the layer again in plain ops, on the values that it saved. A unit is one sequence.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.ops import Arrange, Use
from .._graph.passages import per_slot
from .._graph.site import Link, Site
from .._linalg.outer import Outer
from .._linalg.precision import at_least_float32
from .._shared.torch_private import fused_cell_gates
from ._broadcast import sum_units
from ._registry import built_in

_RELU, _TANH, _LSTM, _GRU = range(4)


class _Product(NamedTuple):
    """One weight's product at every time step, in time order: `[batch, width]` each."""

    inputs: list[Tensor]
    outputs: list[Tensor]


def _unroll(
    mode: int, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, list[Tensor], list[_Product]]:
    """Run one direction of one layer over `x: [time, batch, width]`.

    Returns:
        Its output, its last state, and the products of its input, hidden and projection weights.
    """
    w_ih, w_hh, *others = weights
    b_ih, b_hh = [bias for bias in others if bias.ndim == 1] or (None, None)
    w_hr = next((weight for weight in others if weight.ndim == 2), None)
    from_input = torch.nn.functional.linear(x, w_ih, b_ih).requires_grad_().unbind()
    products = [_Product(list(x.detach()), list(from_input)), _Product([], []), _Product([], [])]

    def times(product: _Product, h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product.inputs.append(h.detach())
        product.outputs.append(torch.nn.functional.linear(h, weight, bias).requires_grad_())
        return product.outputs[-1]

    h, c, outputs = state[0], state[-1], []
    for gates in from_input[::-1] if reverse else from_input:
        hidden = times(products[1], h, w_hh, b_hh)
        if mode == _LSTM:
            enter, forget, new, leave = (gates + hidden).chunk(4, dim=1)
            c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
            h = leave.sigmoid() * c.tanh()
            h = h if w_hr is None else times(products[2], h, w_hr, None)
        elif mode == _GRU:
            (x_reset, x_keep, x_new), (reset, keep, new) = gates.chunk(3, 1), hidden.chunk(3, 1)
            new = (x_new + (x_reset + reset).sigmoid() * new).tanh()
            h = torch.lerp(new, h, (x_keep + keep).sigmoid())
        else:
            h = (gates + hidden).tanh() if mode == _TANH else (gates + hidden).relu()
        outputs.append(h)
    if reverse:
        for steps in (outputs, *products[1], *products[2]):
            steps.reverse()
    return torch.stack(outputs), [h, c], products[: 2 + (w_hr is not None)]


class _Replay:
    """A stack of layers run again, from which any cotangents can be taken back to the gates."""

    def __init__(
        self,
        mode: int,
        x: Tensor,
        state: Sequence[Tensor],
        layers: Sequence[Sequence[tuple[Sequence[Tensor], bool]]],
    ) -> None:
        """`layers` has each direction's weights, and whether it is the reverse one."""
        dtype = at_least_float32(x.dtype)
        x, finals = x.detach().to(dtype), list[list[Tensor]]()
        self.products: list[list[_Product]] = []
        with torch.enable_grad():
            for directions in layers:
                outputs = []
                for weights, reverse in directions:
                    start = [part[len(finals)].detach().to(dtype) for part in state]
                    precise = [weight.detach().to(dtype) for weight in weights]
                    output, final, products = _unroll(mode, x, start, precise, reverse)
                    outputs.append(output)
                    finals.append(final)
                    self.products.append(products)
                x = torch.cat(outputs, dim=2)
            self._outputs = [x, *(torch.stack(part) for part in zip(*finals, strict=True))]

    def gate_cotangents(self, cotangents: Mapping[int, Tensor]) -> list[list[Tensor]]:
        """Return `[time, batch, width]` for each of `products`."""
        ends = [step for products in self.products for p in products for step in p.outputs]
        starts = [self._outputs[at] for at in cotangents]
        seeds = [c.to(y).view(y.shape) for c, y in zip(cotangents.values(), starts, strict=True)]
        found = torch.autograd.grad(starts, ends, seeds, retain_graph=True, allow_unused=True)
        steps = (torch.zeros_like(y) if g is None else g for y, g in zip(ends, found, strict=True))
        return [
            [torch.stack([next(steps) for _ in product.outputs]) for product in products]
            for products in self.products
        ]


def _weight_use(
    site: Site, slot: int, cell: int, kind: int, is_bias: bool, batch_first: bool, state_dim: int
) -> Use:
    """Return the use of weight `kind` (ih, hh, their biases, hr) of one layer and direction."""
    shape = site.input_shape(slot)
    product = kind % 2 if is_bias else min(kind, 2)

    def replay() -> _Replay:
        again: _Replay = site.once("replay", lambda: _replay(site))
        return again

    def in_layout(steps: Tensor) -> Tensor:
        return steps.transpose(0, 1) if batch_first else steps

    def derive(cotangents: Mapping[int, Tensor]) -> Tensor:
        seeds = {at: c if at else in_layout(c) for at, c in cotangents.items()}
        gates = site.once(id(cotangents), lambda: replay().gate_cotangents(seeds))
        return in_layout(gates[cell][product])

    def rows(cotangent: Tensor, arrange: Arrange) -> Tensor | Outer:
        gates = cotangent.flatten(1, 2)
        if is_bias:
            return sum_units(gates).reshape(len(gates), *shape)
        inputs = arrange(in_layout(torch.stack(replay().products[cell][product].inputs)))
        return Outer(gates[:, :, None], inputs.flatten(1, 2)[:, :, None]).reshape(shape)

    others = {1: [state_dim], 2: [state_dim]}
    size = None if is_bias else math.prod(site.shape[:2]) * (shape[0] + shape[1])
    dims = [0 if batch_first else 1]
    return Use(dims, rows, other_outputs=others, derive=derive, factor_size=size)


def _replay(site: Site) -> _Replay:
    saved = site.saved
    if site.node.name().startswith("Mkldnn"):
        weights = [saved(f"weight{at}") for at in range(4 if saved("has_biases") else 2)]
        state = [saved("hx_")[None], saved("cx_")[None]]
        return _Replay(_LSTM, saved("input"), state, [[(weights, saved("reverse"))]])
    each, flat = saved("weight_stride0"), saved("weight")
    # Under autocast each weight is a column of one flat buffer.
    hidden = saved("hidden_size")
    gates = hidden * {_LSTM: 4, _GRU: 3}.get(saved("mode"), 1)
    shapes = [(gates, -1)] * 2 + [(gates,)] * (2 if each >= 4 else 0) + [(-1, hidden)]
    cells = [
        [weight.reshape(shape) for weight, shape in zip(flat[at : at + each], shapes, strict=False)]
        for at in range(0, len(flat), each)
    ]
    if saved("bidirectional"):
        layers = [[(a, False), (b, True)] for a, b in zip(cells[::2], cells[1::2], strict=True)]
    else:
        layers = [[(cell, False)] for cell in cells]
    x = saved("input").transpose(0, 1) if saved("batch_first") else saved("input")
    state = [saved("hx"), saved("cx")] if saved("mode") == _LSTM else [saved("hx")]
    return _Replay(saved("mode"), x, state, layers)


def _onednn_batch(link: Link) -> Sequence[int | None]:
    """Sequences are `[time, batch, width]`, and states `[batch, width]`."""
    batch = 1 if link.slot == 0 else 0 if link.slot > 4 else None
    return [None, batch] if link.output == 0 else [batch]


@built_in("MkldnnRnnLayerBackward0", _onednn_batch, every_output=True)
def onednn_lstm(site: Site, slot: int) -> Use | None:
    """One direction of one layer: the slots are the input, four weights and the two states."""
    return (
        _weight_use(site, slot, 0, slot - 1, len(site.input_shape(slot)) == 1, False, 0)
        if 1 <= slot <= 4
        else None
    )


def _cudnn_batch(link: Link) -> Sequence[int | None]:
    """States are `[layers, batch, width]`. A packed sequence has no dimension for the batch."""
    in_sequence = 0 if link.site.saved("batch_first") else 1
    if len(link.shape) != 3 or len(link.input_shape) != 3:
        return ()
    batch = in_sequence if link.slot == 0 else 1
    return [*[None] * (in_sequence if link.output == 0 else 1), batch]


@built_in("CudnnRnnBackward0 MiopenRnnBackward0", _cudnn_batch, every_output=True)
def cudnn_layers(site: Site, slot: int) -> Use | None:
    """A whole stack: the slots are the input, each layer's weights and the states."""
    saved = site.saved
    if len(site.shape) != 3 or len(site.input_shape(slot)) == 3:
        return None
    if saved("train") and saved("dropout") and saved("num_layers") > 1:  # Its masks are hidden.
        return None
    cell, kind = divmod(slot - 1, saved("weight_stride0"))
    is_bias = saved("weight_stride0") >= 4 and kind in (2, 3)
    return _weight_use(site, slot, cell, kind, is_bias, saved("batch_first"), 1)


@built_in(
    "ThnnFusedLstmCellBackward0 ThnnFusedGruCellBackward0",
    per_slot([0], [0], [0]),
    every_output=True,
)
def fused_cell(site: Site, slot: int) -> Use | None:
    """The slots are the two products, which `mm` serves, the state, and the two biases."""

    def derive(cotangents: Mapping[int, Tensor]) -> Tensor:
        gates = site.once(
            id(cotangents), lambda: fused_cell_gates(site.saved, site.node, cotangents)
        )
        result: Tensor = gates[slot - 3]
        return result

    use = Use([0], lambda gates, _: sum_units(gates), other_outputs={1: [0]}, derive=derive)
    return use if slot >= 3 else None
