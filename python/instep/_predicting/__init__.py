"""predict() and assemble()."""
