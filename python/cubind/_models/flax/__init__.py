"""Attention and fp8 products in Flax's layers."""
