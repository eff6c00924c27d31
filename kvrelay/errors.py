class SetupError(Exception):
    """A command cannot go on, for a reason that its user can mend.

    The command line prints the message as one line, without a traceback.
    """


def first_line(error: BaseException) -> str:
    """What fits of a library's error in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
