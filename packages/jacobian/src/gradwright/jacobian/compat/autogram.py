"""`torchjd.autogram`."""

from torch import Tensor, nn

from .._api.gramians import gramian

__all__ = ["Engine"]


class Engine:
    """Gramians with respect to the parameters of any modules. It adds no hooks to them.

    Args:
        modules: A model, or the parts of one whose parameters count.
        batch_dim: It has no effect: the graph shows which samples stay apart.
    """

    def __init__(self, *modules: nn.Module, batch_dim: int | None = None) -> None:
        self._modules = nn.ModuleList(modules)

    def compute_gramian(self, output: Tensor, /) -> Tensor:
        """Return `[m, m]` for the m elements of `output`. The graph is kept."""
        return gramian(output, self._modules.parameters())
