"""CUDA files as people write them: with standard headers, host code and launchers."""
