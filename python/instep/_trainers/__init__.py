"""The parts of `instep.transformers.Trainer`."""
