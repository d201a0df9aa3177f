"""Where the classes that earlier releases pickled are now."""

MOVED = [
    ("_explain", "_api.explain", "Explanation Route"),
    ("_outer", "_linalg.outer", "Outer"),
]
