"""The public names and signatures are a promise: public_api.txt may grow, but no line may break.

After adding to the API, rewrite the file with `python -m tests.integration.test_public_api`.
"""

import enum
import importlib
import inspect
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGES = ["bridge", "engine", "jacobian", "modules", "safe"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    for at, parameter in enumerate(plain):
        if inspect.isfunction(parameter.default):
            plain[at] = parameter.replace(default=...)
    return str(inspect.Signature(plain))


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield name
        members = {}
        for base in reversed(value.__mro__):
            if base.__module__.startswith("gradwright."):
                members |= dict.fromkeys([*vars(base), *getattr(base, "__dataclass_fields__", ())])
        if issubclass(value, enum.Enum):
            members = value.__members__
        for member in sorted(members):
            if member in ("__init__", "__call__") or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name + signature(value) if inspect.isfunction(value) else name


def public_api():
    modules = {name: importlib.import_module(f"gradwright.{name}") for name in PACKAGES}
    return [line for name, module in modules.items() for line in describe(name, module)]


def test_public_names_and_signatures_are_as_pinned():
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
