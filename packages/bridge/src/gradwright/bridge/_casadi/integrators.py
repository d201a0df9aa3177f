"""Restarting a SUNDIALS integrator wherever its controls may jump.

CasADi 3.8 carries the step history across a jump. A tangent that moves one control always jumps,
so its forward sensitivities fail or lose digits. One integrator for each interval meets no jump.
"""

from typing import Any

import casadi as ca

_PLUGINS = {"CvodesInterface": "cvodes", "IdasInterface": "idas"}


def has_jumps(function: Any) -> bool:
    if function.class_name() not in _PLUGINS:
        return False
    controls, intervals = function.size_in("u")
    return bool(controls and intervals > 1 and not function.numel_in("adj_xf"))


def restarted(integrator: Any) -> Any:
    """Return the same function, integrated interval by interval; or None if that cannot be."""
    try:
        start, grid, options = _settings(integrator)
    except RuntimeError:  # it holds a Python callback, which cannot be serialised
        return None
    given = {name: ca.MX.sym(name, integrator.sparsity_in(name)) for name in integrator.name_in()}
    plugin, name = _PLUGINS[integrator.class_name()], integrator.name()
    x, z, q, columns = given["x0"], given["z0"], 0, []
    for k, (t0, tf) in enumerate(zip([start, *grid], grid, strict=False)):
        part = ca.integrator(name, plugin, integrator.oracle(), t0, tf, options)
        end = part(x0=x, z0=z, p=given["p"], u=given["u"][:, k])
        x, z, q = end["xf"], end["zf"], q + end["qf"]
        columns.append({"xf": x, "zf": z, "qf": q})
    outputs = [
        ca.horzcat(*[c[n] for c in columns])
        if integrator.numel_out(n)
        else ca.MX(*integrator.size_out(n))
        for n in integrator.name_out()
    ]
    return ca.Function(name, [*given.values()], outputs)


def _settings(integrator: Any) -> tuple[float, list[float], dict[str, Any]]:
    """Return the start time, the output times and the options.

    CasADi has no getter for these, but its debug serialisation labels every field. So each is read
    by putting what follows its label behind the header of a stream that holds a value of its type.
    """
    text, found = integrator.serialize({"debug": True}), []
    # A value of each type, and the number of bytes at the end of its stream that are the value.
    for label, sample, size in (("t0", 0.5, 9), ("tout", [0.5], 19), ("opts", {"": True}, 0)):
        stream = ca.StringSerializer({"debug": True})
        stream.pack(sample)
        header, marker = stream.encode(), _encoded(f"Integrator::{label}")
        end = len(header) - 2 * size if size else header.index(_encoded("GenericType::dD")) + 28
        found.append(ca.StringDeserializer(header[:end] + text.rpartition(marker)[2]).unpack())
    return found[0], list(found[1]), found[2]


def _encoded(text: str) -> str:
    """Write each byte as two letters, as CasADi's streams do."""
    return "".join(chr(97 + byte % 16) + chr(97 + byte // 16) for byte in text.encode())
