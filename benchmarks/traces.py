"""Finds the public traces that `--traces` names."""

from kvrelay.cli.trace_file import read_trace_file


def of_kind(paths, suffix):
    """By name, the paths of that kind among the given files and folders."""
    files = (f for path in paths for f in (sorted(path.iterdir()) if path.is_dir() else [path]))
    return {file.name.partition(".")[0]: file for file in files if suffix in file.suffixes}


def read(paths, *suffixes):
    """By name, the arrivals of each trace of those kinds: .csv is Azure's, .jsonl Mooncake's."""
    found = (item for suffix in suffixes for item in of_kind(paths, suffix).items())
    return {name: read_trace_file(path) for name, path in found}


def azure_code(paths):
    """Its arrivals. If it is not among the paths, this says so and gives none."""
    found = [calls for name, calls in read(paths, ".csv").items() if name.endswith("code")]
    if not found:
        print("It needs Azure's code trace: see --traces.")
    return found[0] if found else []
