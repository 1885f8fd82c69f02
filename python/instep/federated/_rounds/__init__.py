"""Federated learning in rounds."""
