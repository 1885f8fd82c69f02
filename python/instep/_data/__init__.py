"""Preparing a cache, and loading batches."""
