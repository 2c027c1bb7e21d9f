"""Every architecture of Transformers, built tiny, against its own eager attention."""
