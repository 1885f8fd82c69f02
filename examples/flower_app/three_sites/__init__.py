"""A Flower app whose `train` is that of its simulation."""
