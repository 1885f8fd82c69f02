"""A group's ranks as the workflows see them: agreeing, moving values, sharing a failure."""
