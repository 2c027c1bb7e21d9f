"""Products over groups of rows, and the layer of experts."""
