"""Blockwise fp8: its casts, its conversions and its linear layer."""
