"""Putting a call in the graph: one file, with its Function, for each way that torch runs."""
