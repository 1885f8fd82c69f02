"""Loader and ShardSampler."""
