"""Rebuilding an integrator: with a tighter tolerance, or to restart where its controls may jump.

CasADi 3.8 carries the step history across a jump. A tangent that moves one control always jumps,
so its forward sensitivities fail or lose digits. One integrator for each interval meets no jump.
"""

from typing import Any

import casadi as ca

from .fields import integrator_settings

_PLUGINS = {"CvodesInterface": "cvodes", "IdasInterface": "idas"}


def has_jumps(function: Any) -> bool:
    if function.class_name() not in _PLUGINS:
        return False
    controls, intervals = function.size_in("u")
    return bool(controls and intervals > 1 and not function.numel_in("adj_xf"))


def restarted(integrator: Any) -> Any:
    """Return the same function, integrated interval by interval; or None if that cannot be."""
    if (settings := integrator_settings(integrator)) is None:
        return None
    start, grid, options = settings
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


def accurate(integrator: Any, tolerance: float) -> Any:
    """Return an integrator of the same equations that meets a tolerance, if one can be made."""
    if (settings := integrator_settings(integrator)) is None:
        return integrator
    start, grid, options = settings
    if integrator.class_name() not in _PLUGINS:
        options = {}
    options |= {"abstol": tolerance, "reltol": tolerance, "max_num_steps": 100_000}
    plugin = "idas" if integrator.numel_in("z0") else "cvodes"
    plugin = _PLUGINS.get(integrator.class_name(), plugin)
    return ca.integrator(integrator.name(), plugin, integrator.oracle(), start, grid, options)
