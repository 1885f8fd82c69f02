"""One training step over all ranks."""
