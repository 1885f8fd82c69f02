"""The `instep` command's subcommands."""
