"""`resnet_lrp`, which reads from the graph what precedes and what follows each convolution."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._functions.spellings import Spelling
from .._runtime.call import Call
from .._runtime.reach import call_of, nodes_of
from .._shared.graph import notes_on, op_name, walk
from . import _relevance_graph as graph
from ._arguments import non_negative
from ._attribution import EpsilonLRP
from ._convolutional_lrp import CONVOLUTIONS, GammaLRP, ZBoxLRP
from ._mappings import Audit, for_any_model, refuse


class _Fold(NamedTuple):
    """A tensor is `scale * y + shift`, channel by channel, where y is the result of `call`."""

    call: Call
    scale: Tensor
    shift: Tensor
    between: tuple[Node, ...]  # from y to that tensor; the fold holds if nothing else reads them


class _Role(NamedTuple):
    """What the graph says of one call of a convolution."""

    reads_pixels: bool
    affine: tuple[Tensor, Tensor] | None


_FOLD = "gradwright.fold"
_roles: WeakKeyDictionary[Call, _Role] = WeakKeyDictionary()


class _ConvolutionLRP(ZBoxLRP):
    """`ZBoxLRP` for a call that reads the pixels, and `GammaLRP` for the others."""

    def __init__(
        self, low: float | Tensor, high: float | Tensor, gamma: float, epsilon: float
    ) -> None:
        super().__init__(low, high, epsilon=epsilon)
        self.gamma = non_negative("gamma", gamma)

    def _role(self) -> _Role:
        role = _roles.get(self._running("inputs").call)
        if role is None:
            raise RuntimeError("`resnet_lrp` needs a call of the whole model, and not of a part")
        return role

    def _affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        return self._role().affine

    def _share(self, x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor) -> Tensor:
        kind: Any = ZBoxLRP if self._role().reads_pixels else GammaLRP
        shared: Tensor = kind._share(self, x, weight, bias, grad)
        return shared


def _is_convolution(node: Node) -> bool:
    return (call := call_of(node)) is not None and isinstance(call.rule, _ConvolutionLRP)


def _ends_pixels(node: Node) -> bool:
    """Whether this is a module's rule, after which a convolution does not read the pixels."""
    call = call_of(node)
    return call is not None and call.op is None and type(call.rule) is not EpsilonLRP


def _fold_at(x: Any) -> _Fold | None:
    """How `x` follows from a convolution, with its own node among those between."""
    edge, between = graph.edge_to(x), []
    while edge is not None:
        between.append(node := edge[0])
        if fold := notes_on(node).get(_FOLD):
            return _Fold(fold.call, fold.scale, fold.shift, (*fold.between, *between))
        if (call := call_of(node)) is not None and _is_convolution(node):
            one = x.new_ones(
                call.layer.out_channels, dtype=torch.promote_types(x.dtype, torch.float32)
            )
            return _Fold(call, one, 0 * one, tuple(between))
        inputs = list(graph.varying_edges(node).values())
        edge = inputs[0] if graph.name_of(node) in graph.KEEPS and len(inputs) == 1 else None
    return None


def _folded(op: str, args: tuple[Any, ...]) -> _Fold | None:
    """The fold of the result of this call, if it maps each channel by constants."""
    varying = [at for at, arg in enumerate(args) if graph.edge_to(arg) is not None]
    if varying != [0] and (varying != [1] or op not in ("mul", "add")):
        return None
    x = args[varying[0]]
    fold = _fold_at(x)
    if fold is None:
        return None
    scale, shift, axis = fold.scale, fold.shift, -1 - len(fold.call.layer.kernel_size)
    if op == "batch_norm":
        if len(args) != 9 or args[5] or x.dim() + axis != 1:  # `F.batch_norm` calls it with nine
            return None
        given: list[Any] = [t if t is None else t.detach().to(scale) for t in args[1:5]]
        weight, bias, mean, variance = given
        factor = (variance + args[7]).rsqrt() * (1 if weight is None else weight)
        scale, shift = factor * scale, factor * (shift - mean) + (0 if bias is None else bias)
        return fold._replace(scale=scale, shift=shift)
    other = args[1 - varying[0]]
    if isinstance(other, Tensor):
        channels = other.shape[axis] if other.dim() >= -axis else 1
        if other.numel() != channels or channels not in (1, len(scale)) or other.dim() > x.dim():
            return None
        other = other.detach().reshape(-1).to(scale)
    if op in ("add", "sub"):
        return fold._replace(shift=shift + other if op == "add" else shift - other)
    factor = other if op == "mul" else 1 / (other + 0 * scale)
    return fold._replace(scale=scale * factor, shift=shift * factor)


class _ConvolutionAudit(Audit):
    """Also finds the convolutions that read the pixels, and the norm that follows each."""

    def call(
        self, spelling: Spelling, args: tuple[Any, ...], kwargs: Any, run: Callable[..., Any]
    ) -> Any:
        op = spelling.op
        is_affine = op == "batch_norm" or (op in ("mul", "div", "add", "sub") and len(args) == 2)
        fold = _folded(op, args) if is_affine and not kwargs else None
        result = super().call(spelling, args, kwargs, run)
        if fold is not None and (edge := graph.edge_to(result)) is not None:
            notes_on(edge[0])[_FOLD] = fold
        return result

    def finish(self, result: Any, nodes: list[Node]) -> None:
        super().finish(result, nodes)
        made, roots = set(nodes), nodes_of(result)
        readers = Counter([*roots, *(child for node in nodes for child, _ in node.next_functions)])
        folds = [fold for node in nodes if (fold := notes_on(node).pop(_FOLD, None))]
        affine = {  # The longest comes last.
            fold.call: (fold.scale, fold.shift)
            for fold in sorted(folds, key=lambda fold: len(fold.between))
            if all(readers[node] == 1 for node in fold.between)
        }

        def is_end(node: Node) -> bool:
            return node not in made or _ends_pixels(node) or not graph.varies(node)

        preparing: set[Node] = set()  # the pixels, and what leads from them to a convolution
        for node in filter(_is_convolution, nodes):
            call: Any = call_of(node)
            before = walk(_inputs_of([node]), is_end)
            sources = _inputs_of([node, *before])
            reads_pixels = not any(source in made and _ends_pixels(source) for source in sources)
            _roles.setdefault(call, _Role(reads_pixels, affine.get(call)))
            preparing.update(sources if reads_pixels else ())
        for node in preparing & made:
            self._pass_relevance(node)
        for node in nodes if preparing else ():
            is_box = _is_convolution(node) and _roles[call_of(node)].reads_pixels  # type: ignore[index]
            is_users = _ends_pixels(node) and not _is_convolution(node)
            if not (
                is_box or is_users or node in preparing or preparing.isdisjoint(_inputs_of([node]))
            ):
                refuse(
                    node,
                    f"the pixels reach `{op_name(node)}` around the first convolution, so with "
                    "`resnet_lrp` their gradient would not be their relevance; give that "
                    "convolution GammaLRP, and multiply the gradient by the pixels",
                )

    def _pass_relevance(self, node: Node) -> None:
        """Before the first convolution, the gradient is the relevance itself, and must stay so."""
        name, inputs = graph.name_of(node), graph.varying_edges(node)
        if name in graph.MOVES or (name in ("add", "sub") and list(inputs) == [0]):
            return
        if name in ("mul", "div", "add", "sub", "rsub", "neg", "batchnorm") and len(inputs) == 1:
            node.register_hook(partial(_unscaled, next(iter(inputs))))
        else:
            refuse(
                node,
                f"`resnet_lrp` has no rule for `{op_name(node)}` between the pixels and the first "
                "convolution; move it out of the model, or give that convolution GammaLRP and "
                "multiply the gradient by the pixels",
            )


def _inputs_of(nodes: list[Node]) -> list[Node]:
    return [edge[0] for node in nodes for edge in graph.varying_edges(node).values()]


def _unscaled(position: int, gradients: Any, cotangents: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        cotangents[0].sum_to_size(g.shape).to(g.dtype) if at == position and g is not None else g
        for at, g in enumerate(gradients)
    )


def resnet_lrp(
    model: nn.Module,
    low: float | Tensor,
    high: float | Tensor,
    *,
    gamma: float = 0.25,
    epsilon: float = 1e-6,
) -> dict[Any, Any]:
    """The `rules` for `override` that explain a ResNet, or another network of convolutions.

    A convolution that reads the pixels gets `ZBoxLRP`, the others `GammaLRP`, and linear layers
    `EpsilonLRP`. A batch norm, frozen or not, counts as part of the convolution whose result it
    alone reads. Other ops are treated as by `transformer_lrp`. The gradient of the pixels is their
    relevance.

    Args:
        model: The model, in evaluation mode.
        low: The least value of a pixel as the first convolution gets it, as for `ZBoxLRP`.
        high: The greatest.
        gamma: γ for `GammaLRP`.
        epsilon: The stabiliser of every rule.

    Raises:
        ValueError: If there is no convolution.
    """
    chosen: dict[Any, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, CONVOLUTIONS):
            chosen[name] = _ConvolutionLRP(low, high, gamma, epsilon)
        elif type(module).forward is nn.Linear.forward:
            chosen[name] = EpsilonLRP(epsilon)
    if not any(isinstance(rule, _ConvolutionLRP) for rule in chosen.values()):
        raise ValueError("`model` must have a convolution; use `EpsilonLRP` or `GammaLRP` by type")
    return {**chosen, **for_any_model(_ConvolutionAudit("resnet_lrp"))}
