"""A second device without a GPU: `pytest --stand-in` runs the suite's device cases on it.

Its tensors are plain ones whose memory is the host's, and each op runs torch's CPU kernel. Like a
GPU, it has a backward thread of its own, refuses to mix its tensors with the CPU's, and makes the
host *read* a value in order to see it. Registering it cannot be undone, so it gets a process of its
own.

It has no sparse or nested tensors, autocast casts nothing on it, an op takes a hundred times as
long, and an exception during a backward pass aborts the process. A test that cannot bear one of
those is marked `real_device`.
"""

import contextlib
from numbers import Number

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten, CPU, Key = torch.ops.aten, torch.device("cpu"), torch._C.DispatchKey
_libraries, reads = [], []
"""`reads` gets an entry whenever the host would have to wait for the device."""

_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_WAITS = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2")
_CROSSING = ("copy_", "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward")


def _on_host(tensor):
    storage = tensor.untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    if storage.nbytes():
        host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    else:
        host.resize_(tensor.shape)
    return host.conj() if tensor.is_conj() else host._neg_view() if tensor.is_neg() else host


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset._op_dk(Key.CPU, tensor, storage, *layout)
    return tensor


def _on_device(host):
    host = torch.zeros(host.shape, dtype=host.dtype) if host._is_zerotensor() else host
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _run(op, *args, **kwargs):
    name, ours = op._schema.name.removeprefix("aten::"), {}
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if name not in _CROSSING and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors of {op} to be on the same device, but got cpu")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for the generator of {op}")
    if name in _WAITS or (name == "copy_" and args[0].is_cpu):
        reads.append(name)

    def lowered(value):
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            host = _on_host(value)
            ours[id(host)] = value, host, host.shape
            return host
        return value

    def lifted(value):
        if not isinstance(value, torch.Tensor) or (name == "copy_" and args[0].is_cpu):
            return value
        return ours[id(value)][0] if id(value) in ours else _on_device(value)

    host_args, host_kwargs = tree_map(lowered, (args, kwargs))
    # A number that torch had wrapped in a tensor arrives bare, and may need another overload.
    pairs = zip(op._schema.arguments, args, strict=False)
    is_unwrapped = any(str(a.type) == "Tensor" and isinstance(value, Number) for a, value in pairs)
    result = (op.overloadpacket if is_unwrapped else op)(*host_args, **host_kwargs)
    for tensor, host, shape in ours.values():
        if host.shape != shape:  # an `out` argument, or a resize
            _point_at(tensor, host)
    return tree_map(lifted, result)


def _kernel(function, first):
    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction():  # Modes do not see inside a real kernel.
            return function(first, *args, **kwargs)

    return kernel


def register():
    _setup_privateuseone_for_python_backend(NAME)
    torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.standin.get_rng_state = lambda *_: torch.get_rng_state()
    torch.standin.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    torch.standin.device = lambda _: contextlib.nullcontext()
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    _libraries.append(everything := torch.library.Library("_", "IMPL"))
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    also = {"copy_", "convolution", "convolution_backward"}
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if not full_name.startswith("aten::") or not (
            has_kernel(full_name, "CPU") or full_name[6:] in also
        ):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if name in (*_VIEWS, "set_", "is_set_to"):  # These touch no data.
            library.impl(op, _kernel(op._op_dk, Key.CPU), "PrivateUse1")
        elif not has_kernel(full_name, "CompositeImplicitAutograd"):
            library.impl(op, _kernel(_run, op), "PrivateUse1")
