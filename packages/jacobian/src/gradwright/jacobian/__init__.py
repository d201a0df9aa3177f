"""Jacobians, Gramians and Jacobian descent for PyTorch."""
