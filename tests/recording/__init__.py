"""Tests of cubind.from_torch."""
