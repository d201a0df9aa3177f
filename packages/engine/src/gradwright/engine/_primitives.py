"""The four autograd primitives."""

from collections.abc import Iterable

from torch import Tensor
from torch.overrides import has_torch_function

from . import _fallback
from ._arguments import check_flag, check_output, check_tensor, checked_inputs
from ._backend import Backend, active


def _checked(y: Tensor, inputs: Tensor | Iterable[Tensor]) -> list[Tensor]:
    check_output(y, "y")
    if y.numel() != 1 or y.is_complex():
        raise RuntimeError(
            f"`y` must be real and have exactly one element, got {y.dtype} of shape "
            f"{tuple(y.shape)}; reduce it to a real scalar, or give a cotangent to Plan.vjp"
        )
    return checked_inputs(inputs, (y,))


def _back_end(chosen: Backend, y: Tensor, inputs: list[Tensor]) -> Backend:
    """Only `torch.autograd` hands the call to a subclass's `__torch_function__`."""
    return _fallback if has_torch_function((y, *inputs)) else chosen


def grad(y: Tensor, inputs: Tensor | Iterable[Tensor]) -> list[Tensor | None]:
    """Differentiate `y`, keeping its graph and leaving the inputs' `.grad` alone.

    Args:
        y: A real tensor with exactly one element, of any shape.
        inputs: One tensor or several, leaves or not, that require grad.

    Returns:
        One gradient per input; None for an input that `y` does not depend on.

    Raises:
        RuntimeError: If `y` is not a single real number, or it or an input needs no gradient.
    """
    tensors = _checked(y, inputs)
    return _back_end(active(), y, tensors).grad(y, tensors, True, False, False)


def grad_with_options(
    y: Tensor,
    inputs: Tensor | Iterable[Tensor],
    keep_graph: bool,
    create_graph: bool,
    accumulate_grad: bool,
) -> list[Tensor | None]:
    """`grad`, with the engine's three switches.

    Args:
        y: As in `grad`.
        inputs: As in `grad`.
        keep_graph: Keep the saved tensors, so that the graph can be differentiated again.
        create_graph: Record the backward pass, so that the gradients are differentiable.
        accumulate_grad: Add the gradients into `.grad`, of `inputs` only, and return `[]`.
    """
    tensors = _checked(y, inputs)
    keep_graph = check_flag(keep_graph, "keep_graph")
    create_graph = check_flag(create_graph, "create_graph")
    accumulate_grad = check_flag(accumulate_grad, "accumulate_grad")
    return _back_end(active(), y, tensors).grad(
        y, tensors, keep_graph, create_graph, accumulate_grad
    )


def make_independent(t: Tensor, requires_grad: bool = True) -> Tensor:
    """Return a new leaf that shares the storage of `t` and none of its history."""
    check_tensor(t, "t")
    requires_grad = check_flag(requires_grad, "requires_grad")
    if requires_grad and not (t.is_floating_point() or t.is_complex()):
        raise RuntimeError(
            f"`t` must be floating-point or complex to require grad, got {t.dtype}; "
            "convert it, or pass requires_grad=False"
        )
    return active().make_independent(t, requires_grad)


def drop_variable(t: Tensor) -> Tensor:
    """Return a tensor that shares the storage of `t` and has no autograd metadata.

    `t` itself is unchanged. The two share a version counter, so autograd still notices when a
    saved tensor is overwritten through the result.
    """
    check_tensor(t, "t")
    return active().drop_variable(t)
