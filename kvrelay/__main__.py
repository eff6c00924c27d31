"""Runs the `kvrelay` command as `python -m kvrelay`."""

from kvrelay.cli.main import main

# vLLM's spawned processes import this module again, under another name.
if __name__ == "__main__":
    main()
