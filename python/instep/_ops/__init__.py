"""The public collectives on values and rows."""
