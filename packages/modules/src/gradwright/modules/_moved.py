"""Where the classes and functions that earlier releases pickled are now."""

import sys
from importlib import import_module
from types import ModuleType

# The module that a pickle names, the module that has those names today, and the names.
_MOVED = [
    ("_attach", "_placing.attach", "Attachment attach"),
    ("_attention", "_placing.attention", "ProjectingForward"),
    ("_basic_rules", "_rule.basic", "BackwardFunction BackwardIdentity BackwardUsingForward"),
    ("_bypass", "_placing.bypass", "BypassCheck"),
    ("_functions", "_functions.calls", "FunctionRules Operation _RuledScope _swapped"),
    ("_layer", "_placing.layer", "Layer"),
    ("_rule", "_rule.base", "BackwardModule"),
    ("_rule", "_rule.state", "RuleState"),
    ("_rule_state", "_rule.state", "RuleState"),
]


def register_old_names() -> None:
    """Let `pickle` find each name in the module that it was stored under."""
    for old, new, names in _MOVED:
        home, path = import_module(f"{__package__}.{new}"), f"{__package__}.{old}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names.split():
            setattr(module, name, getattr(home, name))
