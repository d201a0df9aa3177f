"""Putting a rule on one module, and taking it off again."""
