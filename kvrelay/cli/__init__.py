"""The `kvrelay` command. Each service adds its own subcommand by entry point."""
