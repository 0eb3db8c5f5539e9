"""The `fused-norm` command. Each subcommand is a module with `SUMMARY`, `add_arguments` and `run`."""
