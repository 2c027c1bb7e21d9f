"""Flax's nnx, which reads JAX's private names, so that a JAX newer than Flax can keep it from being imported."""

import pytest


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
