"""The `immune-cds train` commands."""
