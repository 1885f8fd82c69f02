"""prepare(): the cache and the dataset that reads it."""
