

@entry
def cast_and_matmul(
    a: Array, b: Fp8, dtype: Any, *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """`matmul` of a wide a, which the op casts as `linear` does. That saves a step of decoding a launch."""
    attributes = {"dtype": dtype_name(to_dtype(dtype)), "b_block_2d": b.block_2d}
    return _MATMUL({"a": a, "b_data": b.data, "b_scales": b.scales}, attributes, backend, config)[0]
