"""global_step()."""
