"""A backward pass that is worked out once and run many times."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ._arguments import as_list, check_flag, check_output, check_tensor, checked_inputs
from ._backend import active
from ._batched import batched_jacobian
from ._dot import Names, draw
from ._graph import edge_of, nodes_between
from ._profile import Profile, measure
from ._shared.torch_private import restore_default_device, results_of

Cotangents = Tensor | Iterable[Tensor | None] | None


def _no_rows(edge: GradientEdge) -> Tensor:
    tensor = results_of(edge.node)[edge.output_nr]
    return torch.empty(0, *tensor.shape, dtype=tensor.dtype, device=tensor.device)


class Plan:
    """The backward pass from `outputs` to `inputs`, walked, pruned and ordered once.

    Each call replays torch's own nodes in that order, without the GIL. Whatever a replay could not
    reproduce exactly, or would make slower, goes to torch's engine instead; `mode` and `reason`
    say which. The results are the engine's either way.

    The plan keeps the graph alive and never frees it. It refers to the tensors as they were when
    it was made, and may be used from several threads.

    Args:
        outputs: One tensor or several, of any shape, that require grad.
        inputs: One tensor or several, leaves or not, that require grad.
    """

    def __init__(
        self, outputs: Tensor | Iterable[Tensor], inputs: Tensor | Iterable[Tensor]
    ) -> None:
        outputs = as_list(outputs, "outputs")
        for i, output in enumerate(outputs):
            check_output(output, f"outputs[{i}]")
            if output.is_nested:
                raise TypeError(f"`outputs[{i}]` must not be nested; pass its values() instead")
        inputs = checked_inputs(inputs, outputs)
        self._runner = active().make_plan(outputs, inputs)
        self._roots = [edge_of(output) for output in outputs]
        self._inputs = [edge_of(tensor) for tensor in inputs]
        # Only the description of the outputs is kept, not their memory.
        self._outputs = [(output.shape, output.dtype, output.device) for output in outputs]
        self._output_layouts = [output.layout for output in outputs]

    @property
    def mode(self) -> Literal["replay", "engine"]:
        """How a call made now would run. Hooks and modes can change it from call to call."""
        return "replay" if self._runner.obstacle() is None else "engine"

    @property
    def reason(self) -> str:
        """Why the plan runs in its current `mode`, in words."""
        return self._runner.obstacle() or "every node is a built-in CPU op without hooks"

    def __repr__(self) -> str:
        return f"Plan(mode={self.mode!r}, reason={self.reason!r})"

    def vjp(self, cotangents: Cotangents = None, create_graph: bool = False) -> list[Tensor | None]:
        """Return the vector-Jacobian product: per input a gradient, or None if it is unused.

        Args:
            cotangents: One per output, of its shape. None stands for 1, for an output that is a
                single real number.
            create_graph: Record the pass, so that the gradients are differentiable.
        """
        if create_graph is not False:
            create_graph = check_flag(create_graph, "create_graph")
        return self._vjp(self._checked(cotangents), create_graph)

    def jacobian(self, *, batched: bool = True) -> list[Tensor | None]:
        """Return per input its dense Jacobian, `[m, *input.shape]`, or None if it is unused.

        The `m` rows are the elements of all outputs, in order. For a graph of built-in ops without
        hooks, many rows share one pass under vmap. Otherwise each takes a pass of its own, so
        anything that has a backward works. The result is not differentiable.

        Args:
            batched: With False, always take one pass for each row, which needs the least memory.
        """
        batched = check_flag(batched, "batched")
        for i, (_, dtype, _) in enumerate(self._outputs):
            if dtype.is_complex:
                raise RuntimeError(
                    f"jacobian needs real outputs, but `outputs[{i}]` is {dtype}; "
                    "plan for torch.view_as_real of it"
                )
            if self._output_layouts[i] != torch.strided:
                raise RuntimeError(
                    f"jacobian needs dense outputs, but `outputs[{i}]` is "
                    f"{self._output_layouts[i]}; plan for its to_dense()"
                )
        if any(shape.numel() for shape, _, _ in self._outputs):
            found = batched and batched_jacobian(
                self._runner, self._outputs, len(self._inputs), lambda: self._ops
            )
            found = found or self._runner.jacobian()
            restore_default_device()
            return found
        # With no rows there is no pass to tell which inputs are used.
        used = set(nodes_between(self._roots, self._inputs))
        return [_no_rows(edge) if edge.node in used else None for edge in self._inputs]

    def profile(self, cotangents: Cotangents = None, *, repeats: int = 3) -> Profile:
        """Measure the time and the saved memory of each node that runs. Print the result.

        Args:
            cotangents: As in `vjp`; by default, ones.
            repeats: How many passes to run. Each node's fastest time is reported.
        """
        if not isinstance(repeats, int) or repeats < 1:
            raise ValueError(f"`repeats` must be a positive integer, got {repeats!r}")
        if cotangents is None:
            cotangents = [torch.ones(s, dtype=t, device=d) for s, t, d in self._outputs]
        checked = self._checked(cotangents)
        nodes = nodes_between(self._roots, self._inputs)
        return measure(nodes, lambda: self._vjp(checked, False), repeats)

    def to_dot(self, names: Names = None) -> str:
        """Return the planned graph, with shapes, as Graphviz source.

        A notebook shows the result as a picture if the `dot` program is installed.

        Args:
            names: Labels for tensors: a module, a dict from name to tensor, or `(name, tensor)`
                pairs. The way to a named tensor that the plan skips is drawn dashed.
        """
        return draw(self._roots, self._inputs, names)

    @cached_property
    def _ops(self) -> set[str]:
        return {node.name() for node in nodes_between(self._roots, self._inputs)}

    def _vjp(self, cotangents: list[Tensor | None], create_graph: bool) -> list[Tensor | None]:
        gradients = self._runner.vjp(cotangents, create_graph)
        restore_default_device()
        return gradients

    def _checked(self, cotangents: Cotangents) -> list[Tensor | None]:
        outputs = self._outputs
        given = [None] * len(outputs) if cotangents is None else as_list(cotangents, "cotangents")
        if len(given) != len(outputs):
            raise ValueError(
                f"`cotangents` must have one entry per output ({len(outputs)}), got {len(given)}"
            )
        for i, cotangent in enumerate(given):
            shape, dtype, _ = outputs[i]
            if cotangent is None:
                if shape.numel() != 1 or dtype.is_complex:
                    raise RuntimeError(
                        f"`cotangents[{i}]` may be left out only for a single real number, but "
                        f"`outputs[{i}]` is {dtype} of shape {tuple(shape)}"
                    )
            elif not isinstance(cotangent, Tensor):
                check_tensor(cotangent, f"cotangents[{i}]")
            elif cotangent.shape != shape or cotangent.dtype.is_complex != dtype.is_complex:
                raise RuntimeError(
                    f"`cotangents[{i}]` must match `outputs[{i}]`, which is {dtype} of shape "
                    f"{tuple(shape)}, got {cotangent.dtype} of shape {tuple(cotangent.shape)}"
                )
        return given
