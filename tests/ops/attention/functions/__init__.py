"""Score and mask functions, bias and dropout."""
