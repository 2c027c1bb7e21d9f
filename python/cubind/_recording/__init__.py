"""What `cubind.from_torch` is made of. Only `child` imports PyTorch, and only in processes of its own."""
