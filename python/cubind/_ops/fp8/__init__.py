"""What `cubind.fp8` exports."""
