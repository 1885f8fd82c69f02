"""Collective calls on values and rows, and what the workflows build on."""
