"""Every private torch name that this package relies on."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.eager_transforms import _autograd_grad
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.utils import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])

_core: Any = torch._C

# The dicts in which a module keeps what is registered on it.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS = "_forward_hooks"
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}

in_func_transform: Callable[[], bool] = _core._are_functorch_transforms_active
in_any_autocast: Callable[[], bool] = _core._is_any_autocast_enabled
jit_tracing_state: Callable[[], object] = _core._get_tracing_state
backward_keeps_graph: Callable[[], bool] = _core._autograd._get_current_graph_task_keep_graph
share_memory: Callable[[Tensor, Tensor], bool] = _core._is_alias_of
_saved_tensor_hooks = _core._autograd._top_saved_tensors_default_hooks
_running_backward = _core._current_graph_task_id
_forward_mode_allowed = _core._is_fwd_grad_enabled  # not inside a Function's `forward`
any_function_mode: Callable[[], int] = _core._len_torch_function_stack


def function_modes() -> list[Any]:
    """This thread's stack of `TorchFunctionMode`s; the last sees a call first."""
    return [_core._get_function_stack_at(at) for at in range(any_function_mode())]


def set_function_modes(modes: Sequence[Any]) -> None:
    while any_function_mode():
        _core._pop_torch_function_stack()
    for mode in modes:
        _core._push_on_torch_function_stack(mode)


def maybe_checkpointed() -> bool:
    """A quick test that is true in every checkpointed region, and seldom elsewhere."""
    if _saved_tensor_hooks(True) is not None or _running_backward() != -1:
        return True
    return not (_forward_mode_allowed() or torch.is_inference_mode_enabled())


def enclosing_checkpoints() -> Iterator[tuple[Any, str, bool]]:
    """The checkpointed regions that the running code is in, from the innermost.

    For each: an object, the name of its attribute that recomputes the region, and whether this run
    is that recomputation. torch keeps no list of them, so they are read off the Python stack.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_globals is vars(checkpoint):
            name, names = frame.f_code.co_name, frame.f_locals
            if name in ("forward", "backward") and "ctx" in names:
                yield names["ctx"], "run_function", name == "backward"
            elif name == "unpack_hook" and "frame" in names:
                yield names["frame"], "recompute_fn", True
            elif "gen" in names and "new_frame" in names["gen"].gi_frame.f_locals:
                yield names["gen"].gi_frame.f_locals["new_frame"], "recompute_fn", False
        frame = frame.f_back


def in_forward_mode() -> bool:
    """Whether dual tensors may be about."""
    return forward_ad._current_level >= 0


def enable_forward_mode() -> AbstractContextManager[Any]:
    """Undo torch's turning forward mode off inside a Function's `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# Dynamo in torch 2.11 takes the public function to be always true.
is_exporting = torch.compiler.is_exporting if torch.__version__ >= "2.13" else _exporting_flag


def version(tensor: Tensor) -> int:
    """The count of in-place changes; inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is a view of, if any."""
    return tensor._base


def backward_will_reach(node: object) -> bool:
    """Whether the running backward pass has a use for a gradient sent to `node`."""
    try:
        return bool(_core._will_engine_execute_node(node))
    except RuntimeError:  # a leaf that `autograd.grad` asks for, or no pass is running
        return True


def parametrization_cache() -> dict[Any, Any]:
    """What `parametrize.cached()` holds, by `(id(module), name)`."""
    return parametrize._cache


def traceable_grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`autograd.grad` in the one form that Dynamo puts in a graph."""
    return _autograd_grad(outputs, inputs, cotangents, retain_graph=True, create_graph=False)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python prelude, which serves only `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


is_func_wrapper: Callable[[Tensor], bool] = _core._functorch.is_functorch_wrapped_tensor


def func_levels(tensor: Tensor) -> list[Tensor]:
    """`tensor`, then what each `torch.func` wrapper holds. Each has a graph of its own."""
    levels = [tensor]
    while is_func_wrapper(levels[-1]):
        levels.append(_core._functorch.get_unwrapped(levels[-1]))
    return levels


def has_tangent(tensor: Tensor) -> bool:
    """Whether any running forward-mode pass, however far out, has a tangent for `tensor`."""
    functorch = _core._functorch
    innermost = functorch.peek_interpreter_stack()
    if innermost is None or innermost.key() == functorch.TransformType.Jvp:
        found = forward_ad.unpack_dual(tensor).tangent is not None
        if found or innermost is None:
            return found
    if functorch.maybe_get_level(tensor) == innermost.level():
        tensor = functorch.get_unwrapped(tensor)
    with temporarily_pop_interpreter_stack():
        return has_tangent(tensor)


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its innermost tangent. Unlike `unpack_dual`, this works under `vmap`."""
    functorch = _core._functorch
    innermost = functorch.peek_interpreter_stack()
    if innermost is None or innermost.key() != functorch.TransformType.Vmap:
        unpacked: Tensor = forward_ad.unpack_dual(tensor, level=0).primal
        return unpacked
    level = innermost.level()
    tensor, dim = functorch._unwrap_batched(tensor, level)
    with temporarily_pop_interpreter_stack():
        tensor = primal(tensor)
    return tensor if dim is None else functorch._add_batch_dim(tensor, dim, level)


def is_escape(error: RuntimeError) -> bool:
    """Whether torch met a tensor outside the `torch.func` transform that it was made in."""
    return "escaped?" in str(error)


@contextmanager
def outside_vmaps(tensors: Sequence[Tensor | None]) -> Iterator[None]:
    """Leave the innermost `vmap`s, as far as they batch none of `tensors`."""
    functorch = _core._functorch
    levels = {
        functorch.maybe_get_level(t) for x in tensors if x is not None for t in func_levels(x)
    }
    with ExitStack() as stack:
        while (top := functorch.peek_interpreter_stack()) is not None:
            if top.key() != functorch.TransformType.Vmap or top.level() in levels:
                break
            stack.enter_context(temporarily_pop_interpreter_stack())
        yield


def inline_or_eager(function: Function) -> Function:
    """Let Dynamo inline `function` whole, or else run it and all that it calls eagerly.

    Unlike `torch.compiler.disable`, this costs nothing per call and does not import Dynamo.
    """
    frames = _core._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def traced_attributes(owner: object) -> dict[str, Any]:
    """A copy of `vars(owner)`, in a form that Dynamo can trace."""
    if _DYNAMO_ITERATES_VARS or not is_dynamo_compiling():
        return dict(owner.__dict__.items())
    torch._dynamo.comptime.comptime(_note_names)
    return {name: getattr(owner, name) for name in _noted()}


def ask_of_fakes(
    question: Callable[[list[Tensor], list[Tensor]], str | None],
    first: list[Tensor],
    second: list[Tensor],
) -> str | None:
    """Under Dynamo: `question(first, second)` of the fake tensors, which have an autograd graph."""
    torch._dynamo.comptime.comptime(_note_answer)
    return _noted()[0] or None


_DYNAMO_ITERATES_VARS = bool(torch.__version__ >= "2.13")
_notes: list[str] = []  # Dynamo compiles under a lock


def _note_names(context: Any) -> None:
    owner = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker()
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    pending = tracer.output.side_effects.store_attr_mutations.get(owner.realize(), {})
    _notes[:] = {**vars(owner.value), **pending}


def _note_answer(context: Any) -> None:
    question = context.get_local("question")._i_will_not_complain_if_bc_breaks_VariableTracker()
    groups = [context.get_local(name).as_proxy() for name in ("first", "second")]
    fakes = [[proxy.node.meta["example_value"] for proxy in group] for group in groups]
    _notes[:] = [question.get_function()(*fakes) or ""]


def _noted() -> tuple[str, ...]:
    return tuple(_notes)


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
_noted._dynamo_marked_constant = True  # type: ignore[attr-defined]
