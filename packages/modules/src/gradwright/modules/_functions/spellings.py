"""The many ways to write one torch op: `torch.add`, `Tensor.add`, `Tensor.add_`, `+`, `+=`."""

import inspect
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
    "ger": "outer",
    "inverse": "linalg_inv",
    "moveaxis": "movedim",
    "multigammaln": "mvlgamma",
    "orgqr": "linalg_householder_product",
    "psi": "digamma",
    "row_stack": "vstack",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    **{f"linalg_{name}": name for name in ("det", "matmul", "matrix_exp", "matrix_power")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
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


@lru_cache(maxsize=4096)
def spelling_of(function: Any) -> Spelling:
    name = getattr(function, "__name__", "").partition(".")[0]  # as in `aten.relu.default`
    name = "__rsub__" if name == "rsub" else name
    is_operator, bare = name.endswith("__"), name.strip("_")
    prefix = bare[0] if is_operator and bare[1:] in _OPERATORS and bare[0] in "ir" else ""
    inplace = prefix == "i" or (name.endswith("_") and not is_operator)
    swapped = prefix == "r" or any(function is other for other in _SWAPPED)
    return Spelling(_op(bare[len(prefix) :]), inplace, swapped, _is_functional(function))


def _op(name: str) -> str:
    name = name.strip("_").removeprefix("special_").removesuffix("_with_indices")
    return _SYNONYMS.get(name, name)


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
