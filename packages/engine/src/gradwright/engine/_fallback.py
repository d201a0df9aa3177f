"""The extension's interface, served by `torch.autograd`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._graph import edge_of


def grad(
    y: Tensor, inputs: Sequence[Tensor], keep_graph: bool, create_graph: bool, accumulate_grad: bool
) -> list[Tensor | None]:
    if accumulate_grad:
        torch.autograd.backward(y, None, keep_graph, create_graph, inputs=inputs)
        return []
    return list(torch.autograd.grad(y, inputs, None, keep_graph, create_graph, allow_unused=True))


def make_independent(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def drop_variable(tensor: Tensor) -> Tensor:
    return tensor.detach()


class Plan:
    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        # Edges, not tensors: a later in-place op moves a tensor to another node.
        self._roots = [edge_of(output) for output in outputs]
        self._inputs = [edge_of(tensor) for tensor in inputs]
        self._output_kinds = [(output.shape, output.dtype, output.device) for output in outputs]

    def obstacle(self) -> str:
        return "the native back end is not in use"

    def vjp(self, cotangents: Sequence[Tensor | None], create_graph: bool) -> list[Tensor | None]:
        return self._pull_back(slice(None), cotangents, create_graph)

    def vjp_of(self, output: int, cotangent: Tensor) -> list[Tensor | None]:
        return self._pull_back(slice(output, output + 1), [cotangent], False)

    def elements_per_row(self) -> None:
        """Python cannot see a graph's hooks, so it cannot vouch for a batched pass."""

    def jacobian(self) -> list[Tensor | None]:
        row_count = sum(shape.numel() for shape, _, _ in self._output_kinds)
        jacobians: list[Tensor | None] = [None] * len(self._inputs)
        row = 0
        for k, (shape, dtype, device) in enumerate(self._output_kinds):
            for index in range(shape.numel()):
                one_hot = torch.zeros(shape, dtype=dtype, device=device)
                one_hot.view(-1)[index] = 1
                for i, gradient in enumerate(self.vjp_of(k, one_hot)):
                    if gradient is None:
                        continue
                    dense = gradient.detach().to_dense()
                    if (rows := jacobians[i]) is None:
                        rows = jacobians[i] = dense.new_zeros(row_count, *dense.shape)
                    rows[row] = dense
                row += 1
        return jacobians

    def _pull_back(
        self, outputs: slice, cotangents: Sequence[Tensor | None], create_graph: bool
    ) -> list[Tensor | None]:
        gradients = torch.autograd.grad(
            self._roots[outputs], self._inputs, cotangents, True, create_graph, allow_unused=True
        )
        return list(gradients)


def make_plan(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Plan:
    return Plan(outputs, inputs)
