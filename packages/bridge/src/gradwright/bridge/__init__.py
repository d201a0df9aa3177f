"""NumPy, SciPy and CasADi code as torch ops."""
