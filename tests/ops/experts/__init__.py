"""grouped_linear and moe."""
