"""`cubind.attention` as an attention backend of diffusers."""
