"""The public functions, and the checks on their arguments."""
