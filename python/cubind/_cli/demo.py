"""`cubind demo`."""


def demo() -> None:
    """Compile a user's kernel and the MXFP8 quantizer, run them under jax.jit, check them and time them."""
    from cubind._cli import tour  # It needs JAX, and other commands do not.

    tour.run()
