"""The many ways to write one torch op: `torch.add`, `Tensor.add`, `Tensor.add_`, `+`, `+=`."""

import inspect
import re
from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_SYNONYMS = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "expit": "sigmoid",
    "fix": "trunc",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
    "gammaln": "lgamma",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "sgn": "sign",
    "logsigmoid": "log_sigmoid",
    "ger": "outer",
    "inverse": "linalg_inv",
    "moveaxis": "movedim",
    "multigammaln": "mvlgamma",
    "orgqr": "linalg_householder_product",
    "psi": "digamma",
    "row_stack": "vstack",
    "safe_softmax": "softmax",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    **{f"linalg_{name}": name for name in ("det", "matmul", "matrix_exp", "matrix_power")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_RESPELLED = {
    *("relu6", "hardtanh", "square", "pow", "clamp", "clamp_min", "clamp_max"),
    *("max", "min", "maximum", "minimum"),
}
# What torch adds to an op's name for a *kernel* of it: a function that computes the op with other
# arguments or results, as `_foreach_add` and `native_layer_norm` do.
_KERNEL_AFFIXES = re.compile(
    "^(foreach|native|fused|unsafe|cudnn|miopen|mkldnn|mps|slow|thnn)_"
    "|_(legit.*|impl_index|(with|no)_update.*|kernel|ex)$"
)
# The kernels that have another name than their ops, by how that name starts.
_KERNELS = {
    "conv": tuple(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    "scaled_dot_product": ("scaled_dot_product_attention",),
    "clamp": ("clamp",),
    "maximum": ("max",),
    "minimum": ("min",),
    "norm": ("linalg_norm", "linalg_vector_norm"),
    "pow": ("square",),
}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
_SWAPPED = (torch.Tensor.where, torch.Tensor.polygamma, torch.embedding)
# The required positional arguments of the functions whose stand-ins in torch give others.
_MISDESCRIBED: dict[Any, tuple[str, ...]] = {
    torch.where: ("condition", "input", "other"),
    torch.Tensor.where: ("input", "condition", "other"),
    torch.linalg.solve_triangular: ("input", "B"),
}
_DISPATCH_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class Spelling(NamedTuple):
    op: str  # the same for every spelling of the op
    inplace: bool
    swapped: bool  # whether the first two operands arrive in the other order, as in `__rsub__`
    in_python: bool  # whether it is a Python function of `nn.functional`, which calls other ops
    kernel_of: tuple[str, ...]  # the ops of which it is a kernel


@lru_cache(maxsize=4096)
def spelling_of(function: Any) -> Spelling:
    name = getattr(function, "__name__", "").partition(".")[0]  # as in `aten.relu.default`
    name = "__rsub__" if name == "rsub" else name
    is_operator, bare = name.endswith("__"), name.strip("_")
    prefix = bare[0] if is_operator and bare[1:] in _OPERATORS and bare[0] in "ir" else ""
    inplace = prefix == "i" or (name.endswith("_") and not is_operator)
    swapped = prefix == "r" or any(function is other for other in _SWAPPED)
    op = _op(bare[len(prefix) :])
    return Spelling(op, inplace, swapped, _is_functional(function), _kernel_of(op))


def _kernel_of(op: str) -> tuple[str, ...]:
    plain = _KERNEL_AFFIXES.sub("", op)
    if plain == op and not op.startswith(("convolution", "scaled_dot_product")):
        return ()
    others = [ops for start, ops in _KERNELS.items() if plain.startswith(start)]
    return (_op(plain), *(others[0] if others else ()))


def _op(name: str) -> str:
    name = name.strip("_").removeprefix("special_").removesuffix("_with_indices")
    return _SYNONYMS.get(name, name)


def respelled(
    spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The same call as one of another op, where its arguments make it one: `nn.ReLU6`'s, say."""
    op, inplace = spelling.op, spelling.inplace or kwargs.get("inplace") is True
    if op not in _RESPELLED or not args or "out" in kwargs:
        return None
    x, *rest = [*args, *[value for name, value in kwargs.items() if name != "inplace"]]
    if op == "relu6":
        return functional.hardtanh, (x,), {"min_val": 0.0, "max_val": 6.0, "inplace": inplace}
    if op == "hardtanh" and rest == [0, 6]:
        return functional.relu6, (x,), {"inplace": inplace}
    if op == "square":
        return torch.Tensor.pow_ if inplace else torch.pow, (x, 2), {}
    if op == "pow" and not spelling.swapped and type(rest[0]) in (int, float) and rest[0] == 2:
        return torch.square_ if inplace else torch.square, (x,), {}
    if op in ("clamp_min", "clamp_max"):
        return torch.clamp_ if inplace else torch.clamp, (x,), {op[-3:]: rest[0]}
    if op in ("max", "min") and len(rest) == 1 and isinstance(rest[0], torch.Tensor):
        return torch.maximum if op == "max" else torch.minimum, (x, rest[0]), {}
    if op in ("maximum", "minimum"):
        return torch.max if op == "maximum" else torch.min, (x, *rest), {}
    if op == "clamp":
        bounds = {**dict(zip(("min", "max"), args[1:], strict=False)), **kwargs}
        given = [name for name, bound in bounds.items() if bound is not None]
        if len(given) == 1:
            return getattr(torch, f"clamp_{given[0]}" + "_" * inplace), (x, bounds[given[0]]), {}
    return None


def _is_functional(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__globals__ is vars(functional)


@cache
def body_of(function: Any) -> Callable[..., Any]:
    """A function of `nn.functional` without the first lines, which hand it to the mode again."""
    names = {**vars(functional), **dict.fromkeys(_DISPATCH_TESTS, lambda *_: False)}
    body = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def by_position(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn `torch.add(a, other=b)` into `torch.add(a, b)`. Optional arguments stay as they are."""
    kwargs = dict(kwargs)
    for name in _required(function)[len(args) :]:
        name = "self" if name == "input" and "self" in kwargs else name  # torch takes either
        if name not in kwargs:
            break
        args += (kwargs.pop(name),)
    return args, kwargs


@lru_cache(maxsize=4096)
def _required(function: Any) -> tuple[str, ...]:
    if function in _MISDESCRIBED:
        return _MISDESCRIBED[function]
    # A built-in has no signature, but torch keeps a Python stand-in for each that does.
    stand_ins = torch.overrides.get_testing_overrides()
    in_torch: Any = vars(torch).get(spelling_of(function).op)
    stand_in = stand_ins.get(function) or stand_ins.get(in_torch)
    parameters = inspect.signature(stand_in or (lambda: None)).parameters.values()
    return tuple(
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    )


def is_torch_function(key: Any) -> bool:
    """Whether `key` is a function or a tensor method of torch's, or one of `operator`'s."""
    home = getattr(getattr(key, "__objclass__", key), "__module__", None) or ""
    is_function = callable(key) and not isinstance(key, (type, torch.nn.Module))
    return is_function and home.partition(".")[0] in ("torch", "_operator")
