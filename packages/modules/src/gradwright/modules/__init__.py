"""Custom backward passes for PyTorch modules, as objects."""
