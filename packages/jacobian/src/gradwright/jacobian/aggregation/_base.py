"""The kinds of aggregator, by how much of the Jacobian they need to see."""

import abc
import json
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._linalg.matrix import Jacobian
from .._linalg.memory import require_gramian_room
from .._linalg.precision import at_least_float32, plain_modes
from .._shared.undo import interruptible
from ._names import Names
from ._options import Check, Vector, check_length, describe, optional, vector

# Up to this many rows and columns, float64 costs less than choosing a precision does.
_TINY = 128

known_gramians = WeakIdKeyDictionary()
"""Its keys are the Gramians that this package has returned: nothing else tells them from a J."""


class Aggregator(nn.Module, abc.ABC):
    """Maps a Jacobian `[m, n]` to an update `[n]`. The result is not differentiable.

    Attributes:
        discards_rows: Whether the result can be finite although some rows are not.
    """

    discards_rows: ClassVar[bool] = False
    # The attributes that the repr shows, each with the check that an assignment to it passes.
    _options: ClassVar[dict[str, Check]] = {}
    # The objectives of the call in progress, and those that the state is indexed by.
    _names: Names | None = None
    _remembered: tuple[str, ...] = ()
    # All names of the last call in which an option went by their positions.
    _order: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._options.get(name)
        super().__setattr__(name, check(name, value) if check else value)
        if check and isinstance(getattr(self, name), Tensor):
            self._order = ()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={describe(getattr(self, name))}" for name in self._options)

    @abc.abstractmethod
    def forward(self, matrix: Tensor) -> Tensor:
        """Return the update for the Jacobian `matrix`."""

    @property
    def row_names(self) -> tuple[str, ...] | None:
        """During a call on named objectives, the name of each row; otherwise None."""
        return None if self._names is None else self._names.present

    def _per_row(self, option: str, values: Vector, m: int) -> Tensor:
        """Return the entries of a `vector` option for this call's `m` rows."""
        names, entries = self._names, values
        if isinstance(values, dict):
            if names is None:
                raise ValueError(
                    f"`{option}` goes by name, but the objectives have none. Pass the losses as a "
                    f"dict with the keys {list(values)}."
                )
            if missing := [name for name in names.present if name not in values]:
                raise ValueError(
                    f"`{option}` must have an entry for the objective {missing[0]!r}, but has only "
                    f"{list(values)}."
                )
            entries = [values[name] for name in names.present]
        elif names is None:
            check_length(option, values, m)
        elif len(values) == len(names.every):
            self._keep_order(f"`{option}`", "Make it a dict by name.")
            entries = names.select(torch.as_tensor(values).tolist())
        else:
            raise ValueError(
                f"`{option}` must have one entry for each of {list(names.every)}, but has "
                f"{len(values)}. Make it a dict by name, or list absent objectives as None."
            )
        return torch.as_tensor(entries, dtype=torch.float64, device="cpu")

    def _keep_order(self, subject: str, remedy: str) -> None:
        """Refuse to let what goes by position pass from one named objective to another."""
        every = self._names.every if self._names else ()
        if every != self._order and set(every) == set(self._order):
            raise ValueError(
                f"{subject} goes by position, but the objectives came as {list(self._order)} and "
                f"now come as {list(every)}. {remedy}"
            )
        if every != self._order:
            self._order = every

    def recall(self, stored: Tensor, m: int, *, dims: int = 1, fill: float = 0) -> Tensor:
        """Return the part of a state that belongs to this call's `m` rows, as a copy.

        The first `dims` dimensions of `stored` have an entry for each objective. One that is new
        gets `fill`, and so do all if they have no names and their number has changed.
        """
        whole, index, _ = self._laid_out(stored, m, dims, fill)
        return whole[index]

    def remember(self, stored: Tensor, values: Tensor, *, dims: int = 1, fill: float = 0) -> Tensor:
        """Return `stored` with `values` in place of what `recall` gave. The absent keep theirs."""
        whole, index, self._remembered = self._laid_out(stored, len(values), dims, fill)
        whole[index] = values
        return whole

    def _laid_out(
        self, stored: Tensor, m: int, dims: int, fill: float
    ) -> tuple[Tensor, tuple[Tensor, ...], tuple[str, ...]]:
        """Return a copy with room for new objectives, the index of this call's, and all names."""
        names, known = self._names, self._remembered
        if names is None:
            size, rows, kept = m, list(range(m)), m if len(stored) == m else 0
            known = known if len(known) == m else ()
        else:
            if not known and len(stored) == len(names.every):  # It was stored without names.
                known = names.every
            kept = len(stored) if len(stored) <= len(known) else 0
            known = tuple(dict.fromkeys([*known, *names.present]))
            size, rows = len(known), Names(known, known).places_of(names.present)
        whole = stored.new_full((size,) * dims + stored.shape[dims:], fill)
        whole[(slice(kept),) * dims] = stored[(slice(kept),) * dims]
        index = torch.tensor(rows, device=stored.device)
        return whole, torch.meshgrid(*[index] * dims, indexing="ij"), known

    def _save_to_state_dict(self, destination: Any, prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if self._remembered:  # As a tensor, since safetensors stores nothing else.
            text = list(json.dumps(self._remembered).encode())
            destination[f"{prefix}_remembered"] = torch.tensor(
                text, dtype=torch.uint8, device="cpu"
            )

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if (text := state.pop(f"{prefix}_remembered", None)) is not None:
            self._remembered = tuple(json.loads(bytes(text.tolist())))
        elif any(key.startswith(prefix) for key in state):
            self._remembered = ()
        super()._load_from_state_dict(state, prefix, *rest)


class ColumnAggregator(Aggregator):
    """An aggregator that treats each column alone, so that ranks can share out the columns.

    A subclass defines `columns`.
    """

    @interruptible
    def forward(self, matrix: Tensor) -> Tensor:
        check_matrix(matrix)
        with plain_modes([matrix]):
            precise = matrix.to(at_least_float32(matrix.dtype))
            return self.columns(precise, 0, matrix.shape[1]).to(matrix.dtype)

    def columns(self, matrix: Tensor, start: int, total: int) -> Tensor:
        """Aggregate `matrix`: the columns from `start` on of a Jacobian that has `total`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define columns(matrix, start, total)."
        )


class GramianAggregator(Aggregator):
    """An aggregator that returns `weights(J Jᵀ) @ J`, so that J need never be formed.

    A subclass defines `solve`, or else `weights`.

    Attributes:
        latest_weights: The weights of the last call on a Jacobian. They are not state.
    """

    latest_weights: Tensor | None = None

    @interruptible
    def forward(self, matrix: Tensor) -> Tensor:
        check_matrix(matrix)
        with plain_modes([matrix]):
            if max(matrix.shape) <= _TINY and not self.discards_rows:
                precise = matrix.double()
                weights = self._record(self.weights(precise @ precise.T), len(matrix))
                return (weights.to(precise) @ precise).to(matrix.dtype)
            jacobian = Jacobian.of_matrix(matrix)
            weights = self._record(self._weigh(jacobian), len(matrix))
            return jacobian.combine(weights, skip_unweighted=self.discards_rows)[0]

    def _record(self, weights: Tensor, m: int) -> Tensor:
        if not isinstance(weights, Tensor) or weights.shape != (m,):
            raise ValueError(
                f"{type(self).__name__} must give a tensor of {m} weights, one for each row, but "
                f"gave {weights!r}."
            )
        self.latest_weights = weights
        return weights

    def _weigh(self, jacobian: Jacobian) -> Tensor:
        require_gramian_room(jacobian.m, torch.float64, jacobian.device)
        return self.weights(jacobian.gramian())

    @interruptible
    def weights(self, gramian: Tensor) -> Tensor:
        """Return the weight of each row, `[m]`, with the dtype and device of `gramian: [m, m]`.

        A Gramian that is not finite gives NaN, and leaves the aggregator's state as it was.
        """
        check_matrix(gramian, "gramian")
        if gramian.shape[0] != gramian.shape[1]:
            raise ValueError(f"`gramian` must be square, but has shape {tuple(gramian.shape)}.")
        with plain_modes([gramian]):
            precise = gramian.to("cpu", torch.float64, copy=True)
            self.check_rows(len(gramian))
            if not self.discards_rows and not math.isfinite(precise.abs().max()):
                return gramian.new_full((len(gramian),), torch.nan)
            return self.solve(precise).to(gramian)

    def check_rows(self, m: int) -> None:
        """Raise ValueError if this aggregator cannot serve `m` objectives."""

    def solve(self, gramian: Tensor) -> Tensor:
        """Return the weights for a float64 Gramian on the CPU, finite unless `discards_rows`."""
        raise NotImplementedError(f"{type(self).__name__} must define solve(gramian).")


class NormAggregator(GramianAggregator):
    """An aggregator whose weights depend on the rows' norms at most: its memory is linear in m.

    A subclass defines `solve_from_norms`.
    """

    def _weigh(self, jacobian: Jacobian) -> Tensor:
        kind = type(self)
        if kind.weights is not NormAggregator.weights or kind.solve is not NormAggregator.solve:
            return super()._weigh(jacobian)
        self.check_rows(jacobian.m)
        norms = jacobian.squared_norms().sqrt()
        if not norms.isfinite().all():
            return torch.full_like(norms, torch.nan)
        return self.solve_from_norms(norms.cpu()).to(norms)

    def solve(self, gramian: Tensor) -> Tensor:
        return self.solve_from_norms(gramian.diagonal().clamp_min(0).sqrt())

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        """Return the weights for finite float64 norms `[m]` on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define solve_from_norms(norms).")


class PreferenceAggregator(GramianAggregator):
    """An aggregator that corrects the combination `pref_vector @ J`, by default the mean."""

    _options: ClassVar[dict[str, Check]] = {"pref_vector": optional(vector)}

    def __init__(self, pref_vector: Vector | None = None) -> None:
        super().__init__()
        self.pref_vector = pref_vector

    def check_rows(self, m: int) -> None:
        if self.pref_vector is not None:
            self._per_row("pref_vector", self.pref_vector, m)

    def _preferences(self, gramian: Tensor) -> Tensor:
        if self.pref_vector is None:
            return gramian.new_full((len(gramian),), 1 / len(gramian))
        return self._per_row("pref_vector", self.pref_vector, len(gramian))


def check_matrix(matrix: Tensor, name: str = "matrix") -> None:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"`{name}` must be a tensor, but is {type(matrix).__name__}.")
    if name == "matrix" and matrix in known_gramians:
        raise ValueError(
            "An aggregator must be called on a Jacobian, but this matrix is a Gramian. For the "
            "weights of the rows, call `aggregator.weights(gramian)`. To aggregate the Gramian's "
            "own rows, pass `gramian.clone()`."
        )
    if matrix.ndim != 2 or not len(matrix) or not matrix.is_floating_point():
        raise ValueError(
            f"`{name}` must be a real floating-point matrix with at least one row, but has shape "
            f"{tuple(matrix.shape)} and is {matrix.dtype}."
        )
