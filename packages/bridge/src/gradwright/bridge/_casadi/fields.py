"""Reading and setting the options that CasADi has no accessor for.

Its debug serialisation labels every field, and writes each byte as two letters.
"""

import struct
from typing import Any

import casadi as ca


def _serialised(function: Any) -> str:
    try:
        return str(function.serialize({"debug": True}))
    except RuntimeError:  # it holds a Python callback
        return ""


def _encoded(text: str) -> str:
    return "".join(chr(97 + byte % 16) + chr(97 + byte // 16) for byte in text.encode())


def _unpacked(layout: str, letters: str) -> tuple[Any, ...]:
    digits = [ord(letter) - 97 for letter in letters[: 2 * struct.calcsize(layout)]]
    pairs = zip(digits[::2], digits[1::2], strict=True)
    return struct.unpack(layout, bytes(low + 16 * high for low, high in pairs))


def numbers(function: Any, label: str, code: str) -> list[Any]:
    """Return a field of the function and of all in it, its own last. `code` is as for `struct`."""
    parts = _serialised(function).split(_encoded(label))[1:]
    return [_unpacked(f"<x{code}", part)[0] for part in parts]


def has_integer_variables(solver: Any) -> bool:
    parts = _serialised(solver).split(_encoded("::discreteV"))[1:]
    return any(any(_unpacked("<xq" + "x?" * _unpacked("<xq", p)[0], p)[1:]) for p in parts)


def raising_on_failure(function: Any) -> Any:
    """Return the function with `error_on_fail` set throughout, or None if that cannot be done."""
    if not (text := _serialised(function)):
        return None
    off, on = (_encoded(f"ProtoFunction::error_on_failb{flag}") for flag in "\0\1")
    return ca.Function.deserialize(text.replace(off, on)) if off in text else function


def integrator_settings(integrator: Any) -> tuple[float, list[float], dict[str, Any]] | None:
    """Return the start time, the output times and the options, or None if they cannot be read.

    Each is read by putting what follows its label behind the header of a stream that holds a value
    of its type.
    """
    if not (text := _serialised(integrator)):
        return None
    found = []
    # A value of each type, and the number of bytes at the end of its stream that are the value.
    for label, sample, size in (("t0", 0.5, 9), ("tout", [0.5], 19), ("opts", {"": True}, 0)):
        stream = ca.StringSerializer({"debug": True})
        stream.pack(sample)
        header, marker = stream.encode(), _encoded(f"Integrator::{label}")
        end = len(header) - 2 * size if size else header.index(_encoded("GenericType::dD")) + 28
        try:
            found.append(ca.StringDeserializer(header[:end] + text.rpartition(marker)[2]).unpack())
        except RuntimeError:  # an option is a function, which refers to earlier parts of the stream
            return None
    return found[0], list(found[1]), found[2]
