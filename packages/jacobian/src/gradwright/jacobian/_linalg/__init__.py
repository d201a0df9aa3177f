"""Rows of a Jacobian, dense or in factors, and the arithmetic on them."""
