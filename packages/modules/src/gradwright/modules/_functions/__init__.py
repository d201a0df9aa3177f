"""Rules on the torch functions that a model calls."""
