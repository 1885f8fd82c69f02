"""The cache that `prepare` builds and reads."""
