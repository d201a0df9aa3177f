"""Value, Jacobian and Laplacian in one forward pass."""
