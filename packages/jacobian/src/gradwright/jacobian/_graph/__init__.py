"""Reading the autograd graph, and running passes over it."""
