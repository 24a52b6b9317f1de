"""Experiments built on sampling and training."""
