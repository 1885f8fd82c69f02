"""What a callback touches: a model's layout, its comparison, its snapshot and DDP's bypass."""
