"""Gradients that survive constants, and whose own derivatives are right or raise."""
