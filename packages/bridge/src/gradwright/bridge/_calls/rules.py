"""A call of a `numpy_op`: choosing among the user's rules, and calling them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._autograd.kernels import Layout, Point, Replay, Request
from .._autograd.node import run
from .._data import arrays, templates
from .._data.arrays import Group, Shape, Unfit, inexact, on_host, to_array, zeros
from .._data.vectors import Space, inner
from .._shared import nests
from .array_call import ArrayCall
from .call import State, transpose
from .differences import by_differences
from .errors import input_name, misfit, output_name
from .higher import by_autograd
from .op import NodeOp, Op
from .results import per_input, per_output, read_gradients, read_outputs, read_tangents

Blocks = dict[tuple[int, int], Any]  # (output, input) -> that block of the Jacobian


class RuleOptions(NodeOp):
    """The arguments of `numpy_op`. A rule is the user's `vjp`, `jvp` or `jacobian` function."""

    _function: Callable[..., Any]
    _rules: dict[str, Callable[..., Any]]
    _copy: bool
    _workers: int
    _residuals: bool
    _vectorized: bool
    _first_order: str | None
    _second_order: str | None
    _step: float | None
    _call_type: Callable[..., "RuleCall"] | None = None  # in place of `RuleCall`
    _order_limit: tuple[int, str] | None = None  # the highest order, and what to say beyond it


class RuleCall(ArrayCall):
    op: RuleOptions

    def __init__(self, op: RuleOptions) -> None:
        self.op = op
        self.name = op.__name__
        self.function = op._function
        self.rules = op._rules
        self.copy = op._copy
        self.workers = op._workers

    @property
    def max_order(self) -> float:  # type: ignore[override]
        if self.op._order_limit is not None:
            return self.op._order_limit[0]
        return math.inf if any(isinstance(rule, Op) for rule in self.rules.values()) else 1

    def beyond_max_order(self) -> str:
        if self.op._order_limit is not None:
            return f"`{self.name}` {self.op._order_limit[1]}"
        return (
            f"`{self.name}` has no second derivative: its rule runs in NumPy, where autograd "
            "cannot follow. Give it a rule that is itself an op, or "
            'second_order="finite_difference"; or use `implicit` or `from_casadi`.'
        )

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = self.unflatten(self.to_arrays(inputs))
        result = self.call_watched(self.function, args, kwargs)
        if self.op._residuals:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(
                    f"`{self.name}` returned {templates.describe(result)}; with residuals=True it "
                    "must return (output, saved)."
                )
            result, state.saved = result[0], templates.copy_containers(self.own(result[1]))
        return read_outputs(self, result)

    def forward_batch(self, inputs: Sequence[Tensor], ids: Tensor, batch: Shape) -> list[Tensor]:
        if not (batch and self.op._vectorized):
            return super().forward_batch(inputs, ids, batch)
        state = State()
        outputs = self.forward(state, inputs)
        for i, output in enumerate(outputs):
            self._require_batch(output, batch, output_name(self, i))
        if self.op._residuals:
            # Split by example, because a derivative may be batched differently from its forward.
            leaves, paths, template = templates.flatten(state.saved, _is_array)
            for array, path in zip(leaves, paths, strict=True):
                self._require_batch(array, batch, f"saved{templates.subscripts(path)}")
            for index, number in np.ndenumerate(to_array(ids)):
                parts = [array[(*index, ...)] for array in leaves]
                self.state_of(number).saved = nests.fill(template, parts)
        return outputs

    def _require_batch(self, value: Any, batch: Shape, where: str) -> None:
        if tuple(value.shape[: len(batch)]) != tuple(batch):
            raise RuntimeError(
                f"`{self.name}` is declared vectorized, but returned shape {tuple(value.shape)} "
                f"for {where}; expected the leading batch axes {tuple(batch)}."
            )

    def differentiate(self, layout: Layout, operands: Sequence[Any], batch: Shape) -> list[Tensor]:
        point, request = layout.split(operands)
        direct = request.order == 1 and ("vjp" if layout.reverse else "jvp") in self.rules
        if not (batch and 0 not in batch and self.op._vectorized and direct):
            return super().differentiate(layout, operands, batch)
        at = (self._batch_state(point.ids, batch), point.inputs, point.outputs)
        if request.cotangents is None:
            return self.complete(layout, self.jvp(*at, request.directions[0], batch), batch)
        return self.complete(layout, self.vjp(*at, request.cotangents, layout.wanted, batch), batch)

    def _batch_state(self, ids: Tensor | None, batch: Shape) -> State:
        state = State()
        if self.op._residuals:
            numbers = [None] * math.prod(batch) if ids is None else ids.flatten().tolist()
            examples = [templates.flatten(self.state_of(n).saved, _is_array) for n in numbers]
            columns = zip(*(leaves for leaves, _, _ in examples), strict=True)
            stacked = [np.stack(column).reshape(*batch, *column[0].shape) for column in columns]
            state.saved = nests.fill(examples[0][2], stacked)
        return state

    def vjp(
        self,
        state: State,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        cotangents: Group,
        wanted: Sequence[bool],
        batch: Shape = (),
    ) -> Group:
        if "vjp" in self.rules:
            returned = self._call_rule("vjp", state, inputs, outputs, cotangents, batch)
            return read_gradients(self, "vjp", returned, wanted, batch)
        if "jacobian" in self.rules:
            return self._contract(self._matrices(state, inputs, outputs), cotangents, wanted)
        self._require_rule()
        return super().vjp(state, inputs, outputs, cotangents, wanted)

    def jvp(
        self,
        state: State,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        tangents: Group,
        batch: Shape = (),
    ) -> Group:
        if "jvp" in self.rules:
            returned = self._call_rule("jvp", state, inputs, outputs, tangents, batch)
            return read_tangents(self, "jvp", returned, batch)
        if "jacobian" in self.rules:
            return self._contract(self._matrices(state, inputs, outputs), tangents, None)
        if "vjp" in self.rules:
            return super().jvp(state, inputs, outputs, tangents)
        self._require_rule()
        request = Request(None, [tangents], self.inexact_outputs)
        return by_differences(self, Point(inputs, outputs, None), request, self.op._step)

    def _require_rule(self) -> None:
        if not self.rules and self.op._first_order is None:
            raise RuntimeError(
                f"`{self.name}` has no derivative. Give it a vjp, jvp or jacobian rule, or "
                'first_order="finite_difference"; or detach its inputs.'
            )

    def _call_rule(
        self,
        kind: str,
        state: State,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        vector: Group = (),
        batch: Shape = (),
    ) -> Any:
        rule = self.rules[kind]
        if kind == "vjp":
            vector = self.all_cotangents(vector, batch)
        elif kind == "jvp":
            pairs = zip(vector, self.input_likes, strict=True)
            vector = [zeros(like, batch) if t is None else t for t, like in pairs]
        values: Any = [*inputs, *outputs, *vector]
        values = values if isinstance(rule, Op) else self.to_arrays(values)
        first, second = len(inputs), len(inputs) + len(outputs)
        args, kwargs = self.unflatten(values[:first])
        output = nests.fill(self.result, values[first:second])
        if self.op._residuals:
            kwargs = {**kwargs, "saved": self.own(state.saved)}
        if kind == "vjp":
            return rule(nests.fill(self.result, values[second:]), output, *args, **kwargs)
        if kind == "jacobian":
            return rule(output, *args, **kwargs)
        tangents = tuple(self.with_patterns(values[second:]))
        if self.arguments is not None:
            tangents = tuple(_tangent_of(argument, tangents) for argument in self.arguments[0])
        return rule(tangents, output, *args, **kwargs)

    def _blocks(self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Blocks:
        returned = self._call_rule("jacobian", state, inputs, outputs)
        wanted = [inexact(dtype) for _, dtype, _ in self.input_likes]
        return {
            (o, i): block
            for o, row in enumerate(per_output(self, "jacobian", returned))
            if row is not None
            for i, block in enumerate(per_input(self, "jacobian", row, wanted))
            if block is not None and wanted[i]
        }

    def _matrices(self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        """Return the blocks as dense or sparse matrices, from the one evaluation of the rule."""

        def evaluate() -> Blocks:
            blocks = self._blocks(state, inputs, outputs)
            for (o, i), block in blocks.items():
                rows, columns = self.output_likes[o][0], self.input_likes[i][0]
                pattern = self.patterns.get(i)
                columns = columns if pattern is None else pattern.shape
                try:
                    matrix = block.tocsr() if hasattr(block, "tocsr") else arrays.as_array(block)
                    arrays.fit_shape(matrix, (*rows, *columns))
                except Unfit as unfit:
                    where = f"{output_name(self, o)} by {input_name(self, i)}"
                    raise misfit(self, "jacobian", where, unfit) from None
                matrix = matrix.reshape((math.prod(rows), math.prod(columns)))
                if pattern is not None:
                    matrix = matrix[:, np.ravel_multi_index(pattern.coordinates, columns)]
                blocks[o, i] = matrix.copy() if self.copy else matrix
            return blocks

        return state.once("jacobian", evaluate)

    def _contract(self, matrices: Blocks, vector: Group, wanted: Sequence[bool] | None) -> Group:
        """Return Jᴴ·vector for the wanted inputs, or J·vector if `wanted` is None."""
        likes = self.output_likes if wanted is None else self.input_likes
        flat = [t if t is None else to_array(t, copy=False).reshape(-1) for t in on_host(vector)]
        sums: dict[int, Any] = {}
        for (o, i), matrix in matrices.items():
            if wanted is None and (tangent := flat[i]) is not None:
                sums[o] = sums.get(o, 0) + matrix @ tangent
            elif wanted is not None and wanted[i] and (cotangent := flat[o]) is not None:
                sums[i] = sums.get(i, 0) + (matrix.T @ cotangent.conj()).conj()
        return [
            arrays.to_derivative(sums[k].reshape(like[0]), like, (), False) if k in sums else None
            for k, like in enumerate(likes)
        ]

    def higher_derivative(self, point: Point, request: Request) -> Group:
        if self.op._second_order is not None:
            return by_differences(self, point, request, self.op._step)
        # A `vjp` serves forward mode only by being differentiated once more, by its cotangent.
        preferred = (
            ("jvp", "jacobian") if request.cotangents is None else ("vjp", "jacobian", "jvp")
        )
        kind = next((kind for kind in preferred if isinstance(self.rules.get(kind), Op)), None)
        if kind is not None:
            form = functools.partial(self._form, kind, point)
            return by_autograd(point.inputs, point.outputs, request, form)
        *others, last = request.directions
        wanted = [direction is not None for direction in last]
        return transpose(
            lambda basis: self.higher_derivative(point, Request(basis, others, wanted)),
            Space(self.output_likes, request.wanted),
            Space(self.input_likes, wanted),
            last,
            State(),
        )

    def _form(
        self, kind: str, point: Point, inputs: Sequence[Tensor], cotangents: Group, tangents: Group
    ) -> Tensor:
        """Return ⟨cotangents, J·tangents⟩ from a rule that is an op, so autograd can follow."""
        known = point.outputs if point.ids is None else [*point.outputs, point.ids]
        outputs = run(Replay(self, known), inputs)[: len(point.outputs)]
        state = self.state_of(point.ids)
        if kind == "vjp":
            returned = self._call_rule("vjp", state, inputs, outputs, cotangents)
            wanted = [tangent is not None for tangent in tangents]
            entries = list(per_input(self, "vjp", returned, wanted))
            for i, pattern in self.patterns.items():
                if entries[i] is not None and entries[i].ndim == 2:
                    entries[i] = pattern.entries_of(entries[i])
            return inner(_shaped(entries, tangents), tangents)
        if kind == "jvp":
            returned = self._call_rule("jvp", state, inputs, outputs, tangents)
            return inner(cotangents, _shaped(per_output(self, "jvp", returned), cotangents))
        factors, blocks = [], []
        for (o, i), block in self._blocks(state, inputs, outputs).items():
            v, t = cotangents[o], tangents[i]
            if v is not None and t is not None:
                factors.append(torch.outer(v.flatten(), t.flatten().conj().to(v.device)))
                blocks.append(block)
        return inner(factors, _shaped(blocks, factors))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (np.ndarray, np.generic))


def _shaped(entries: Sequence[Any], others: Group) -> Group:
    return [
        None if entry is None or other is None else entry.reshape(other.shape).to(other.device)
        for entry, other in zip(entries, others, strict=True)
    ]


def _tangent_of(argument: Any, tangents: Sequence[Any]) -> Any:
    """Nest tangents like an argument's template, with None for whatever is not a tensor."""
    if not templates.flatten(argument, lambda leaf: type(leaf) is nests.Placeholder)[0]:
        return None
    return nests.map_leaves(
        lambda leaf: tangents[leaf.index] if nests.is_placeholder(leaf) else None,
        argument,
        lambda _: True,
    )
