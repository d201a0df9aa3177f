"""What the manual shows is a promise: public_api.txt may grow, but no line may break.

It pins each exported name, its signature, and those members of a class that the reference pages
list or the text has used. Rewrite it with `python -m tests.integration.test_public_api`.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

from torch import Tensor

from tests.integration.code_blocks import ROOT

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGES = ["bridge", "engine", "jacobian", "modules", "safe"]
MANUAL = " ".join(page.read_text("utf-8") for page in ROOT.glob("docs/**/*.md"))
USED_MEMBERS = set(re.findall(r"[.`](\w+)", MANUAL))
PINNED_NAMES = {line.partition("(")[0] for line in PINNED.read_text().splitlines()}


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
    elif value is Tensor:  # An alias for annotations, whose members change with torch.
        yield name
    elif inspect.isclass(value):
        has_init = inspect.isfunction(value.__init__) and any(
            "__init__" in vars(base) and base.__module__.startswith("gradwright.")
            for base in value.__mro__
        )
        yield name + signature(value.__init__) if has_init else name
        is_listed = ".compat." not in f".{name}"  # Its classes have no reference page.
        for member in sorted({*vars(value), *getattr(value, "__dataclass_fields__", ())}):
            found = getattr(value, member, None)
            is_documented = inspect.isroutine(found) or isinstance(found, property | enum.Enum)
            is_shown = is_listed and is_documented and found.__doc__
            is_used = member in USED_MEMBERS or f"{name}.{member}" in PINNED_NAMES
            if not member.startswith("_") and (is_shown or is_used):
                yield from describe(f"{name}.{member}", found)
    else:
        yield name + signature(value) if inspect.isfunction(value) else name


def public_api():
    modules = {name: importlib.import_module(f"gradwright.{name}") for name in PACKAGES}
    return [line for name, module in modules.items() for line in describe(name, module)]


def test_public_names_and_signatures_are_as_pinned():
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
