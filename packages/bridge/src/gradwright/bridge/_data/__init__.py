"""Tensors, arrays and the containers that hold them. Nothing here differentiates."""
