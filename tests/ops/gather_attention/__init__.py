"""Attention over each query's own keys."""
