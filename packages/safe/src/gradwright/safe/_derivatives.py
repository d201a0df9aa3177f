"""Higher derivatives that are zero, not an error, where they vanish identically."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ._arguments import as_list, check_tensor, input_list, input_names
from ._constants import DisconnectedGradientWarning, is_constant, vet_constants
from ._diagnosis import Reason
from ._explain import generic_cotangent
from ._graph import Graph, depends_on, edge_of, has_graph, notes_on, recording, walk
from ._passes import Pullback
from ._structure import diagnose_structure

# On a CPU, batching more points times coordinates than this spills the cache and gets slower.
_CPU_BATCH = 8192
# With two coordinates and fewer points than this, batching saves less than checking for it costs.
_FEW_POINTS = 512

_DERIVATIVE_OF = "gradwright.safe.derivative_of"
_MAY_BE_ZERO = (Reason.NOT_IN_GRAPH, Reason.NO_GRAD, Reason.INFERENCE_MODE)


def _differentiated_edges(graph: Graph) -> set[tuple[Node | None, int]]:
    """The edges in the graphs of the tensors that the derivatives in `graph` were taken of."""
    edges: set[tuple[Node | None, int]] = set()
    seen: set[Node] = set()
    nodes = graph.nodes
    while nodes:
        sources = [source for node in nodes for source in notes_on(node).get(_DERIVATIVE_OF, ())]
        nodes = set(walk(sources, stop_at=seen.__contains__))
        seen |= nodes
        edges.update(edge for node in nodes for edge in node.next_functions)
    return edges


def _vet(y: Tensor, names: Sequence[str], inputs: Sequence[Tensor], strict: bool) -> None:
    """Object unless the first derivative exists. Only after that is "no graph" a proof of zero."""
    if len(inputs) == 1 and depends_on(y, edge_of(inputs[0])):
        return
    graph = Graph([y])
    found = (diagnose_structure(n, x, [y], graph) for n, x in zip(names, inputs, strict=True))
    absent = [(problem, x) for problem, x in zip(found, inputs, strict=True) if problem]
    if not absent:
        return
    earlier = _differentiated_edges(graph)
    problems = [problem for problem, x in absent if edge_of(x) not in earlier]
    disconnected = bool(problems) and len(problems) == len(inputs)
    errors = [p for p in problems if p.reason not in _MAY_BE_ZERO or (strict and disconnected)]
    if errors:
        raise RuntimeError("\n".join(["there is no derivative for", *map(str, errors)]))
    if not has_graph(y):
        vet_constants([y], stacklevel=3)
    elif disconnected and not is_constant(y):
        warnings.warn(f"returning zeros; {problems[0]}", DisconnectedGradientWarning, stacklevel=3)


def _finished(result: Tensor, y: Tensor, x: Tensor, create_graph: bool) -> Tensor:
    """Mark `result` as a derivative of `y`, so that it is no mistake if a variable dropped out."""
    if not create_graph:
        return result.detach()
    if result.grad_fn is None:
        # A graph lets backward() work. A sum of no elements is zero, even if `x` holds NaN.
        result = result + x.flatten()[:0].sum().real
    # The node of a copy owns the graph of `y`, as a custom Function's own node object may not.
    source = y.clone().grad_fn
    if result.grad_fn is not None and source is not None:
        notes_on(result.grad_fn).setdefault(_DERIVATIVE_OF, []).append(source)
    return result


def _as_points(y: Tensor, x: Tensor) -> torch.Size:
    """Check that `y` is one value per point of `x`, and return the shape of the batch of points."""
    _check_coordinates(x)
    check_tensor(y, "y")
    for batch in [x.shape, x.shape[:-1]] if x.ndim <= 1 else [x.shape[:-1]]:
        if y.shape in (batch, (*batch, 1)):
            return batch
    raise ValueError(
        f"`y` must hold one value per point, shape [N] or [N, 1] for `x` of shape [N, d], got "
        f"{tuple(y.shape)} for {tuple(x.shape)}; take the components of a vector one at a time"
    )


def _check_coordinates(x: Tensor) -> None:
    check_tensor(x, "x")
    if x.is_complex():
        raise TypeError(f"`x` must be real, got {x.dtype}")


def _by_parts(operator: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """A backward pass from a complex `y` would give the derivative of its real part only."""
    return torch.complex(operator(y.real), operator(y.imag)) if y.is_complex() else operator(y)


def _gradient(y: Tensor, x: Tensor, create_graph: bool) -> Tensor:
    return Pullback([y], [x])([torch.ones_like(y)], create_graph)[0]


def _diagonal(
    v: Tensor, x: Tensor, create_graph: bool, batched: bool, source: Pullback | None = None
) -> Tensor:
    """`dv_i / dx_i` at every point, for `v` and `x` of shape `[..., d]`."""
    d = x.shape[-1]
    if x.numel() == 0:
        return torch.zeros_like(x)
    pull_back = Pullback([v], [x], source)
    basis = torch.eye(d, dtype=v.dtype, device=v.device)
    one_hots = basis.view(d, *[1] * (v.ndim - 1), d).expand(d, *v.shape)
    pays = d > 2 or (d == 2 and x.numel() >= d * _FEW_POINTS)
    if batched and pays and pull_back.can_batch():
        chunk_size = max(4, _CPU_BATCH * d // x.numel()) if x.is_cpu else d
        row = torch.vmap(
            lambda one_hot: pull_back([one_hot], create_graph)[0],
            chunk_size=chunk_size if chunk_size < d else None,
        )
        # A hook may need real tensors. The loop raises any error that is not about batching.
        with suppress(RuntimeError):
            rows: Tensor = row(one_hots)
            return rows.diagonal(dim1=0, dim2=-1)
    return torch.stack([pull_back([one_hots[i]], create_graph)[0][..., i] for i in range(d)], -1)


def _derivative(y: Tensor, x: Tensor, order: int, create_graph: bool, batched: bool) -> Tensor:
    """`x` is `[..., d]` if it has more elements than `y`, and one coordinate per point if not."""
    pull_back = Pullback([y], [x])
    (first,) = pull_back([torch.ones_like(y)], create_graph or order > 1)
    if order == 1 or x.numel() == 0:
        return first
    one_coordinate = x.numel() == y.numel()
    if order == 2 and not one_coordinate:
        return _diagonal(first, x, create_graph, batched, pull_back)

    def along(index: tuple[object, ...]) -> Tensor:
        column = first
        for remaining in reversed(range(order - 1)):
            column = _gradient(column[index], x, create_graph or remaining > 0)  # type: ignore[index]
        return column[index]  # type: ignore[index]

    if one_coordinate:
        return along((...,))
    return torch.stack([along((..., i)) for i in range(x.shape[-1])], -1)


def derivative(
    y: Tensor,
    x: Tensor,
    order: int = 1,
    *,
    create_graph: bool = True,
    strict: bool = False,
    batched: bool = True,
) -> Tensor:
    """Return `d^order y / dx_i^order` at every point, for every coordinate `i`.

    Each `y[n]` must depend on `x[n]` alone; `check_pointwise` tests that. A higher derivative that
    vanishes identically comes back as zeros. The graph of `y` is kept.

    Args:
        y: One real or complex value per point, `[N]` or `[N, 1]`.
        x: The points, `[N, d]` or `[N]`. There may be several batch dimensions in place of `N`.
        order: How many times to differentiate, from 1.
        create_graph: Make the result differentiable, by `x` and by the parameters.
        strict: Raise if `y` does not depend on `x`, instead of returning zeros.
        batched: Take the second derivatives of all coordinates in one vmapped pass where the ops
            allow it. Turn it off if a hook inside the model must see ordinary tensors.

    Returns:
        A tensor of the shape of `x`.

    Raises:
        RuntimeError: If `x` is frozen, or is a fresh slice, view or cast of the tensor that was
            used, with the text of `explain`.

    Warns:
        DisconnectedGradientWarning: If `y` has a graph without `x` in it, or has none while grad
            mode is off.
    """
    _as_points(y, x)
    if not isinstance(order, int) or isinstance(order, bool):
        raise TypeError(f"`order` must be an integer, got {type(order).__name__}")
    if order < 1:
        raise ValueError(f"`order` must be at least 1, got {order}")
    _vet(y, ["x"], [x], strict)
    with recording():
        result = _by_parts(lambda part: _derivative(part, x, order, create_graph, batched), y)
        return _finished(result, y, x, create_graph)


def laplacian(
    y: Tensor, x: Tensor, *, create_graph: bool = True, strict: bool = False, batched: bool = True
) -> Tensor:
    """Return `Σ_i d²y / dx_i²` at every point, `[N]`. The arguments are those of `derivative`."""
    batch = _as_points(y, x)
    _vet(y, ["x"], [x], strict)
    with recording():
        result = _by_parts(lambda part: _derivative(part, x, 2, create_graph, batched), y)
        return _finished(result if x.shape == batch else result.sum(-1), y, x, create_graph)


def divergence(
    v: Tensor, x: Tensor, *, create_graph: bool = True, strict: bool = False, batched: bool = True
) -> Tensor:
    """Return `Σ_i dv_i / dx_i` at every point, `[N]`.

    The field `v` has the shape of `x`: `[N, d]`, or `[N]` in one dimension. The other arguments,
    and the need for independent points, are those of `derivative`.
    """
    _check_coordinates(x)
    check_tensor(v, "v")
    if v.shape != x.shape:
        raise ValueError(f"`v` must have the shape of `x`, {tuple(x.shape)}, got {tuple(v.shape)}")
    _vet(v, ["x"], [x], strict)

    def real_divergence(field: Tensor) -> Tensor:
        if x.ndim <= 1:
            return _gradient(field, x, create_graph)
        return _diagonal(field, x, create_graph, batched).sum(-1)

    with recording():
        return _finished(_by_parts(real_divergence, v), v, x, create_graph)


def hvp(
    y: Tensor,
    inputs: Tensor | Iterable[Tensor],
    vectors: Tensor | Iterable[Tensor],
    *,
    create_graph: bool = True,
    strict: bool = False,
) -> list[Tensor]:
    """Return the Hessian of `y` times a vector, one block per input.

    Blocks that vanish identically, as for a linear or unused input, are zeros. The graph is kept.

    Args:
        y: A real tensor with one element.
        inputs: One tensor or several that require grad.
        vectors: One tensor per input, of its shape.
        create_graph: Make the result differentiable.
        strict: Raise if `y` depends on none of the inputs, instead of returning zeros.
    """
    check_tensor(y, "y")
    if y.numel() != 1 or y.is_complex():
        raise ValueError(f"`y` must be one real number, got {y.dtype} of shape {tuple(y.shape)}")
    keys, inputs = input_list(inputs)
    vectors = as_list(vectors) if keys is None else _in_order(vectors, keys)
    if len(vectors) != len(inputs):
        raise ValueError(
            f"`vectors` must have one entry per input ({len(inputs)}), got {len(vectors)}"
        )
    names = input_names(keys, len(inputs))
    for i, (name, x, vector) in enumerate(zip(names, inputs, vectors, strict=True)):
        check_tensor(x, name)
        check_tensor(vector, f"vectors[{i}]")
        if vector.shape != x.shape:
            raise ValueError(
                f"`vectors[{i}]` must have the shape of `{name}`, {tuple(x.shape)}, "
                f"got {tuple(vector.shape)}"
            )
    if not inputs:
        return []
    _vet(y, names, inputs, strict)
    with recording():
        gradients = Pullback([y], inputs)([torch.ones_like(y)], create_graph=True)
        products = Pullback([g.to_dense() for g in gradients], inputs)(vectors, create_graph)
        return [_finished(p, y, x, create_graph) for p, x in zip(products, inputs, strict=True)]


def _in_order(vectors: object, keys: Sequence[object]) -> list[Tensor]:
    vector_keys, values = input_list(vectors)
    if vector_keys is None:
        return values
    if set(vector_keys) != set(keys):
        raise ValueError(f"`vectors` must have the keys of `inputs`, {keys}, got {vector_keys}")
    by_key = dict(zip(vector_keys, values, strict=True))
    return [by_key[key] for key in keys]


def check_pointwise(y: Tensor, x: Tensor) -> None:
    """Raise unless each `y[n]` depends on `x[n]` alone, as the pointwise derivatives assume.

    BatchNorm in training mode, attention across points and normalising by a batch statistic all
    break that. The check takes `2 log2(N)` backward passes, needs no tolerance and keeps the graph.
    It tests first derivatives at these points, so call it once, on typical data.

    Args:
        y: The values, `[N, ...]`.
        x: The points, `[N, ...]`. Only the first dimension counts as the batch.

    Raises:
        RuntimeError: Naming a point that influences another.
    """
    check_tensor(y, "y")
    check_tensor(x, "x")
    if min(y.ndim, x.ndim) == 0 or len(y) != len(x):
        raise ValueError(
            "`y` and `x` must have the same number of points along their first dimension, got "
            f"shapes {tuple(y.shape)} and {tuple(x.shape)}"
        )
    _vet(y, ["x"], [x], strict=False)
    if x.numel() == 0:
        return
    if not y.isfinite().all():  # A NaN in the backward pass would hide every leak.
        raise ValueError("`y` must be finite for the check to tell anything, got NaN or inf")
    pull_back = Pullback([y], [x])
    weights = generic_cotangent(y, torch.Generator().manual_seed(0))
    index = torch.arange(len(x), device=y.device)
    # Two points differ in some bit of their index, so one of these halves separates them.
    for bit in range((len(x) - 1).bit_length()):
        for half in ((index >> bit) & 1 == side for side in (0, 1)):
            cotangent = weights * half.view(-1, *[1] * (y.ndim - 1))
            gradient = pull_back([cotangent], create_graph=False)[0].reshape(len(x), -1)
            # NaN here is a zero cotangent times the point's own infinite derivative.
            leaks = (gradient.abs() > 0).any(1) & ~half.to(x.device)
            if leaks.any():
                raise RuntimeError(
                    f"the points are not independent: `x[{int(leaks.nonzero()[0])}]` influences "
                    "`y` at other points, so a pointwise derivative would include their terms. "
                    "Look for BatchNorm in training mode, or a statistic or attention across the "
                    "batch."
                )
