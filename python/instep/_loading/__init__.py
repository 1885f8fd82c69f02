"""Loaders and samplers: the order of the samples, their deal, and the position in it."""
