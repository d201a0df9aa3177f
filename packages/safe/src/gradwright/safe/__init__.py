"""A tolerant autograd.grad that explains itself."""
