"""Derivatives of the solution of equations, by the implicit function theorem."""
