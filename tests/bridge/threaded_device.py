"""A device whose backward passes run on a thread of their own, as a GPU's do.

Registering it cannot be undone, so this is a program: `python -m tests.bridge.threaded_device`.
"""

import faulthandler
import os
import threading

import numpy as np
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from gradwright.bridge import argmin, implicit, numpy_op

_setup_privateuseone_for_python_backend("far")
FAR, CPU = torch.device("far", 0), torch.device("cpu")
reads = []


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=FAR, **layout)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        stays = kwargs.get("device") != CPU
        if "device" in kwargs:
            kwargs["device"] = CPU
        if func is torch.ops.aten.copy_.default:
            stays = isinstance(args[0], Far)
        if not stays or func is torch.ops.aten._local_scalar_dense.default:
            reads.append(func)
        held, kwargs = tree_map_only(Far, lambda t: t.held, (args, kwargs))
        result = func(*held, **kwargs)
        if func._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, Far, result) if stays else result


library = torch.library.Library("aten", "IMPL")
for name, make in {
    "empty.memory_format": torch.empty,
    "empty_strided": torch.empty_strided,
}.items():
    library.impl(
        name, lambda *a, make=make, dtype=None, **_: Far(make(*a, dtype=dtype)), "PrivateUse1"
    )


def workers_do_not_wait_for_the_device_thread():
    solvers = [
        implicit(np.cbrt, lambda x, p: x * x * x - p, workers=2),
        implicit(np.cbrt, lambda x, p: x * x * x - p, workers=2, linear_solver="cg"),
        argmin(np.cbrt, lambda x, p: (x**4 / 4 - p * x).sum(), workers=2),
    ]
    for solve in solvers:
        p, threads = torch.tensor([[1.0], [8.0]]).to(FAR).requires_grad_(), []
        x = torch.vmap(solve)(p)
        x.register_hook(lambda _, threads=threads: threads.append(threading.current_thread()))
        (slope,) = torch.autograd.grad(x.sum(), p, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), p)
        assert threads[0] is not threading.main_thread()
        assert_close(slope.cpu(), torch.tensor([[1 / 3], [1 / 12]]))
        assert_close(curvature.cpu(), torch.tensor([[-2 / 9], [-1 / 144]]))


def host_reads_do_not_grow_with_the_number_of_tensors():
    ops = [
        numpy_op(lambda *p: p, lambda g, y, *p: g),
        implicit(lambda *p: p, lambda x, *p: [a - b for a, b in zip(x, p, strict=True)]),
        argmin(lambda *p: p, lambda x, *p: (torch.cat(x) - torch.cat(p)).square().sum()),
    ]
    for op in ops:
        counts = []
        for count in (2, 12):
            inputs = [torch.ones(2).to(FAR).requires_grad_() for _ in range(count)]
            reads.clear()
            torch.autograd.grad(torch.cat(op(*inputs)).sum(), inputs)
            counts.append(len(reads))
        assert 0 < counts[0] == counts[1], (op, counts)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(90, exit=True)
    workers_do_not_wait_for_the_device_thread()
    host_reads_do_not_grow_with_the_number_of_tensors()
    os._exit(0)  # the device's thread calls into Python while the interpreter shuts down
