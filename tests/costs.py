"""Counting what a step costs, so that the figures are the same on any machine."""

import contextlib
import functools
import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# How much longer a multiply-add takes in float32 or float64 than in half precision, on an H100.
WIDE_PRODUCT = 12
_PRODUCTS = {"mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "_linear_pointwise"}


class Meter(TorchDispatchMode):
    """Counts the ops that run under it.

    Attributes:
        arithmetic: The multiply-adds of products and convolutions, weighted by their precision.
        peak: The most bytes that the tensors made under it have held at once.
        launches: The ops that are not views.
    """

    def __init__(self):
        super().__init__()
        self.arithmetic = self.peak = self.launches = self._bytes = 0
        self._alive = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        operands, results = _plain((args, kwargs)), _plain(result)
        self.launches += not op.is_view
        if operands and results:
            count = _multiply_adds(op, args, kwargs or {}, operands, result)
            self.arithmetic += count * (1 if operands[-1].element_size() < 4 else WIDE_PRODUCT)
        given = {id(storage) for storage in [tensor.untyped_storage() for tensor in operands]}
        for tensor in results:
            if id(storage := tensor.untyped_storage()) not in given and storage not in self._alive:
                self._alive.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self._bytes += change
        self.peak = max(self.peak, self._bytes)


def _plain(nest):
    kinds = torch.Tensor, torch.nn.Parameter
    return [x for x in tree_leaves(nest) if type(x) in kinds and x.layout == torch.strided]


def _multiply_adds(op, args, kwargs, operands, result):
    name = op.overloadpacket.__name__.rstrip("_")
    if name in _PRODUCTS:
        return result.numel() * operands["add" in name].shape[-1]
    if name == "convolution":
        return (args[0] if args[6] else result).numel() * args[1][0].numel()
    if name == "convolution_backward":
        return args[1 if args[7] else 0].numel() * args[2][0].numel() * sum(args[10][:2])
    return 0


@contextlib.contextmanager
def widening_products():
    """Let the CPU multiply half precision into float32, as CUDA's tensor cores do."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::bmm.dtype", "CPU"):
            library.impl("bmm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        yield


class Costs(NamedTuple):
    arithmetic: float
    peak: float
    launches: float


def sgd(losses):
    functools.reduce(torch.add, map(torch.sum, tree_leaves(losses))).backward()


def relative_costs(model, losses, step, baseline=sgd):
    """Return the costs of `step(losses())`, forward included, as multiples of the baseline's."""
    found = []
    for run in (step, baseline):
        model.zero_grad()
        with widening_products(), Meter() as meter:
            run(losses())
        found.append((meter.arithmetic, meter.peak, meter.launches))
    return Costs(*(ours / theirs for ours, theirs in zip(*found, strict=True)))
