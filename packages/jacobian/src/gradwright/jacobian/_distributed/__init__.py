"""Jacobians whose rows are spread over the ranks of a job."""
