"""Higher derivatives and vector calculus that are zero, not an error, where they vanish."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from .._arguments import as_list, check_tensor, input_list, input_names
from .._gradients.passes import Pullback
from .._shared.graph import recording
from .._shared.torch_private import as_dense
from .independence import refuse_any_mixing, refuse_mixing
from .points import Dims, batch_of, check_coordinates, columns_of
from .vanishing import finished, require_dependence

# On a CPU, batching more points times coordinates than this spills the cache and gets slower.
_CPU_BATCH = 8192
# With two coordinates and fewer points than this, batching saves less than checking for it costs.
_FEW_POINTS = 512


class _Field:
    """Real `values` at the points `x`, whose shapes both begin with `batch`.

    Below, `d` counts the chosen `columns` of `x`, and the `k` components of the values are
    flattened. A field made by `gradients` has the field that it came from as its `source`.
    """

    def __init__(
        self,
        values: Tensor,
        x: Tensor,
        batch: torch.Size,
        columns: list[int],
        batched: bool,
        source: Pullback | None = None,
    ) -> None:
        self.values, self.x, self.batch = values, x, batch
        self.columns, self.batched = columns, batched
        self.k = values.shape[len(batch) :].numel()
        self.pull_back = Pullback([values], [x], source)

    def _one_hots(self) -> Tensor:
        """`[k, *values.shape]`: for each component, a cotangent that picks it at every point."""
        basis = torch.eye(self.k, dtype=self.values.dtype, device=self.values.device)
        components = self.values.shape[len(self.batch) :]
        basis = basis.view(self.k, *[1] * len(self.batch), *components)
        return basis.expand(self.k, *self.values.shape)

    def _gradient(self, one_hot: Tensor, create_graph: bool) -> Tensor:
        (gradient,) = self.pull_back([one_hot], create_graph)
        if self.x.shape == self.batch:
            return gradient.unsqueeze(-1)
        is_whole = self.columns == list(range(self.x.shape[-1]))
        return gradient if is_whole else torch.stack([gradient[..., c] for c in self.columns], -1)

    def gradients(self) -> Iterator["_Field"]:
        """The gradient of each component in turn, as a field of `d` components."""
        for one_hot in self._one_hots():
            gradient = self._gradient(one_hot, create_graph=True)
            yield _Field(gradient, self.x, self.batch, self.columns, self.batched, self.pull_back)

    def _batched_rows(self, create_graph: bool) -> Tensor | None:
        """`[k, *batch, d]` from one vmapped pass. Only an optimisation: None if it cannot serve."""
        k, points = self.k, self.batch.numel()
        pays = points > 0 and (k > 2 or (k == 2 and points >= _FEW_POINTS))
        if self.batched and pays and self.pull_back.can_batch():
            chunk_size = max(4, _CPU_BATCH // points) if self.x.is_cpu else k
            rows = torch.vmap(
                lambda one_hot: self._gradient(one_hot, create_graph),
                chunk_size=chunk_size if chunk_size < k else None,
            )
            # A hook may need real tensors. The loop raises any error that is not about batching.
            with suppress(RuntimeError):
                return rows(self._one_hots())
        return None

    def jacobian(self, create_graph: bool) -> Tensor:
        """`[*batch, k, d]`."""
        if (rows := self._batched_rows(create_graph)) is not None:
            return rows.movedim(0, -2)
        return self.stacked([self._gradient(e, create_graph) for e in self._one_hots()], 1)

    def diagonal(self, create_graph: bool) -> Tensor:
        """`[*batch, k]`: component `i` differentiated with respect to column `i % d`."""
        d = len(self.columns)
        if self.k and (rows := self._batched_rows(create_graph)) is not None:
            if self.k == d:
                return rows.diagonal(dim1=0, dim2=-1)
            blocks = rows.unflatten(0, (-1, d)).diagonal(dim1=1, dim2=-1)
            return torch.flatten(blocks.movedim(0, -2), -2)
        one_hots = enumerate(self._one_hots())
        return self.stacked([self._gradient(e, create_graph)[..., i % d] for i, e in one_hots], 0)

    def stacked(self, parts: list[Tensor], coordinate_axes: int) -> Tensor:
        """One part for each component, `[*batch, d, ...]`, joined as `[*batch, k, d, ...]`."""
        if not parts:
            return self.x.new_zeros(*self.batch, 0, *[len(self.columns)] * coordinate_axes)
        axis = len(self.batch)
        return parts[0].unsqueeze(axis) if len(parts) == 1 else torch.stack(parts, axis)


def _columns(x: Tensor, batch: torch.Size, dims: Dims) -> list[int]:
    return columns_of(dims, 1 if x.shape == batch else x.shape[-1])


def _apply(
    operator: Callable[[_Field], Tensor],
    y: Tensor,
    x: Tensor,
    batch: torch.Size,
    columns: list[int],
    create_graph: bool,
    strict: bool,
    batched: bool,
) -> Tensor:
    """Check that `y` can be differentiated point by point, and apply the linear `operator`."""
    require_dependence(y, ["x"], [x], strict, stacklevel=3)
    with recording():
        # A backward pass from a complex `y` would give the derivative of its real part only.
        results = []
        for part in (y.real, y.imag) if y.is_complex() else (y,):
            field = _Field(part, x, batch, columns, batched)
            refuse_mixing(field.pull_back, part, batch)
            results.append(operator(field))
        result = torch.complex(*results) if y.is_complex() else results[0]
        return finished(result, y, x, create_graph)


def _components(y: Tensor, batch: torch.Size) -> tuple[int, ...]:
    """The shape of one point's value, in which a lone component counts as a scalar."""
    shape = tuple(y.shape[len(batch) :])
    return () if shape == (1,) else shape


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

    Each `y[n]` must depend on `x[n]` alone. A higher derivative that vanishes identically comes
    back as zeros. The graph of `y` is kept.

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
        RuntimeError: If the points are not independent. If `x` is frozen, or is a fresh slice,
            view or cast of the tensor that was used, or `y` has no graph while grad mode is off.

    Warns:
        DisconnectedGradientWarning: If `y` has a graph without `x` in it.
    """
    batch = batch_of(y, x, scalar=True)
    if not isinstance(order, int) or isinstance(order, bool):
        raise TypeError(f"`order` must be an integer, got {type(order).__name__}")
    if order < 1:
        raise ValueError(f"`order` must be at least 1, got {order}")

    def along(first: Tensor, column: int) -> Tensor:
        values = first[..., column]
        for remaining in reversed(range(order - 1)):
            field = _Field(values, x, batch, [column], batched)
            values = field.diagonal(create_graph or remaining > 0)[..., 0]
        return values

    def operator(field: _Field) -> Tensor:
        if order == 1 or x.numel() == 0:
            return field.pull_back([torch.ones_like(field.values)], create_graph)[0]
        (first,) = field.gradients()
        if order == 2:
            return first.diagonal(create_graph).reshape(x.shape)
        return torch.stack([along(first.values, i) for i in field.columns], -1).reshape(x.shape)

    return _apply(operator, y, x, batch, _columns(x, batch, None), create_graph, strict, batched)


def jacobian(
    y: Tensor,
    x: Tensor,
    *,
    dims: Dims = None,
    create_graph: bool = True,
    strict: bool = False,
    batched: bool = True,
) -> Tensor:
    """Return `dy_j / dx_i` at every point: `[N, k, d]` for `y` `[N, k]`, and `[N, d]` for `[N]`.

    `dims` lists the columns of `x` to differentiate by, in order; by default, all. The other
    arguments, and the need for independent points, are those of `derivative`.
    """
    batch = batch_of(y, x)
    columns = _columns(x, batch, dims)

    def operator(field: _Field) -> Tensor:
        return field.jacobian(create_graph).reshape(*y.shape, len(columns))

    return _apply(operator, y, x, batch, columns, create_graph, strict, batched)


def hessian(
    y: Tensor,
    x: Tensor,
    *,
    dims: Dims = None,
    create_graph: bool = True,
    strict: bool = False,
    batched: bool = True,
) -> Tensor:
    """Return `d²y / dx_i dx_j` at every point: `[N, d, d]`, or `[N, k, d, d]` for k > 1 fields.

    The arguments are those of `jacobian`.
    """
    batch = batch_of(y, x)
    columns = _columns(x, batch, dims)

    def operator(field: _Field) -> Tensor:
        blocks = field.stacked([first.jacobian(create_graph) for first in field.gradients()], 2)
        return blocks.reshape(*batch, *_components(y, batch), len(columns), len(columns))

    return _apply(operator, y, x, batch, columns, create_graph, strict, batched)


def laplacian(
    y: Tensor,
    x: Tensor,
    *,
    dims: Dims = None,
    create_graph: bool = True,
    strict: bool = False,
    batched: bool = True,
) -> Tensor:
    """Return `Σ_i d²y / dx_i²` at every point: `[N]`, or `[N, k]` for k > 1 fields.

    The arguments are those of `jacobian`. `forward_laplacian` is faster for most networks.
    """
    batch = batch_of(y, x)

    def operator(field: _Field) -> Tensor:
        sums = [first.diagonal(create_graph).sum(-1) for first in field.gradients()]
        shape = _components(y, batch)
        return field.stacked(sums, 0).reshape(*batch, *shape) if shape else sums[0]

    return _apply(operator, y, x, batch, _columns(x, batch, dims), create_graph, strict, batched)


def divergence(
    v: Tensor,
    x: Tensor,
    *,
    dims: Dims = None,
    create_graph: bool = True,
    strict: bool = False,
    batched: bool = True,
) -> Tensor:
    """Return `Σ_i dv_i / dx_i` at every point, `[N]`.

    The field `v` is `[N, d]`, with one component for each of `dims`, or `[N]` in one dimension. For
    `[N, k, d]` the result is `[N, k]`. The other arguments are those of `jacobian`.
    """
    check_coordinates(x)
    check_tensor(v, "v")
    batch = x.shape if x.ndim <= 1 else x.shape[:-1]
    columns = _columns(x, batch, dims)
    d = len(columns)
    components = v.shape[len(batch) :] or (1,)
    if v.shape[: len(batch)] != batch or components[-1] != d:
        expected = f"the shape of `x`, {tuple(x.shape)}"
        if dims is not None:
            expected = f"one component for each of `dims`, shape {(*batch, d)}"
        raise ValueError(f"`v` must have {expected}, got {tuple(v.shape)}")

    def operator(field: _Field) -> Tensor:
        return field.diagonal(create_graph).reshape(*batch, *components).sum(-1)

    return _apply(operator, v, x, batch, columns, create_graph, strict, batched)


def curl(
    v: Tensor,
    x: Tensor,
    *,
    dims: Dims = None,
    create_graph: bool = True,
    strict: bool = False,
    batched: bool = True,
) -> Tensor:
    """Return the curl of `v` at every point: `[N, 3]`, or `[N]` in two dimensions.

    `v` has one component for each of `dims`. The other arguments are those of `jacobian`.
    """
    batch = batch_of(v, x, name="v")
    columns = _columns(x, batch, dims)
    if len(columns) not in (2, 3) or v.shape != (*batch, len(columns)):
        raise ValueError(
            "curl needs 2 or 3 dimensions of space and as many components, got `v` of shape "
            f"{tuple(v.shape)} and {len(columns)} columns of `x`; choose the columns with `dims`"
        )

    def operator(field: _Field) -> Tensor:
        slopes = field.jacobian(create_graph)
        twist = slopes - slopes.mT
        if len(columns) == 2:
            return twist[..., 1, 0]
        return torch.stack([twist[..., 2, 1], twist[..., 0, 2], twist[..., 1, 0]], -1)

    return _apply(operator, v, x, batch, columns, create_graph, strict, batched)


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
    require_dependence(y, names, inputs, strict, stacklevel=2)
    with recording():
        pull_back = Pullback([y], inputs)
        gradients = pull_back([torch.ones_like(y)], create_graph=True)
        products = Pullback(list(map(as_dense, gradients)), inputs)(vectors, create_graph)
        return [finished(p, y, x, create_graph) for p, x in zip(products, inputs, strict=True)]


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
    It is stricter than the one that the derivatives make, and finds an influence however weak.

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
    require_dependence(y, ["x"], [x], strict=False, stacklevel=2)
    if x.numel() == 0 or len(x) == 1:
        return
    if not y.isfinite().all():  # A NaN in the backward pass would hide every leak.
        raise ValueError("`y` must be finite for the check to tell anything, got NaN or inf")
    refuse_any_mixing(Pullback([y], [x]), y, y.shape[:1])
