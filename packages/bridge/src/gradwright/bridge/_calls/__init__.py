"""One call of user code, from its arguments to its derivatives."""
