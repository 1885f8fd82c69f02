"""All that depends on torch's internals: the adapter, the backend and private calls."""
