"""The parts of the `instep` command."""
