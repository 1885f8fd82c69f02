"""Federated learning in which each client reports at its own time."""
