"""Score and mask functions, from the caller's Python to the text that the ops read."""
