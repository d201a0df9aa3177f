"""The PyTorch autograd engine, driven from C++."""
