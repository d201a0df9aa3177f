"""Reading and swapping what modules hold. Nothing here knows about autograd nodes."""
