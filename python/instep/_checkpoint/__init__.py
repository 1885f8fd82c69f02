"""Saves and loads a training job's state, sharded or not."""
