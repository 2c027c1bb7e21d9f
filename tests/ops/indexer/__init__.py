"""The MXFP8 casts, plain and fused."""
