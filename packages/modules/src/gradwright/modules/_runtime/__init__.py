"""The record of a call, and running a rule against it, however torch is running."""
