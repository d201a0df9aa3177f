"""What the five packages know about torch, written once.

Each package reaches this folder through a link named `_shared`, and its wheel and sdist hold a
copy. So several copies can be alive in one process: nothing here may hold state, and none of its
classes may end up in a pickle.
"""

__version__ = "0.3.0"
