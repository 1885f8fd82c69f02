"""Local helpers that make no collective calls."""
