"""Backends, prompts, read-outs and rollouts."""
