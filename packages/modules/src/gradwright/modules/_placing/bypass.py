"""Notice a model that uses a ruled module's parameters without calling the module."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._rule.base import BackwardModule
from .._runtime.reach import reached, stops_at
from .._shared import nests
from .._shared.torch_private import FORWARD_HOOKS


class BypassCheck:
    """A forward hook that looks at the graph of the model's first call, as for `F.linear(x, w)`."""

    def __init__(self, model: nn.Module, ruled: dict[str, BackwardModule]) -> None:
        self.model, self.ruled = model, ruled

    def install(self) -> None:
        if self.ruled:
            self.model.register_forward_hook(self)

    def remove(self) -> None:
        hooks = getattr(self.model, FORWARD_HOOKS)
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]

    def __call__(self, model: nn.Module, args: object, result: Any) -> None:
        if is_dynamo_compiling() or not self.ruled:
            return
        outputs = [y for y in nests.leaves(result) if isinstance(y, Tensor) and y.requires_grad]
        if not outputs:
            return
        ruled, self.ruled = self.ruled, {}
        # A rule gets its memo in its first call outside torch.compile.
        idle = [(rule, rule.get_layer()) for rule in ruled.values() if "_memo" not in vars(rule)]
        owned = [(rule, p) for rule, m in idle if m is not None for p in m.parameters()]
        if owned:
            stops = stops_at(dict(enumerate(p for _, p in owned)))
            for rule in {owned[index][0] for index in reached(outputs, stops, compiled=False)[0]}:
                warnings.warn(
                    f"rule `{rule._name()}` of {rule._location} does not act: the model uses that "
                    "layer's parameters without calling it. Put the rule on the function that "
                    "reads them, such as F.linear",
                    stacklevel=2,
                )
