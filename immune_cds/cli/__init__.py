"""The `immune-cds` command, with one module for each subcommand."""
