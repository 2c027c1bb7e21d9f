"""A JAX program as it is lowered for a card."""

import jax


def lower(function, *inputs):
    """The program's text. It needs a card or CUBIND_ARCH."""
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
