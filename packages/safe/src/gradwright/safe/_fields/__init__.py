"""Derivatives of a field over a batch of points, taken point by point."""
