"""Triton kernels as steps of a Plan."""
