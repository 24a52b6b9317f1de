"""Regression, the score, comparisons and rewards. NumPy and SciPy only."""
