"""A rule as an object: its base class, its own state, and what a call keeps for it."""
