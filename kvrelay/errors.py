class SetupError(Exception):
    """A command cannot go on, for a reason that its user can mend.

    The command line prints the message, without a traceback.
    """


def whole_message(error: BaseException) -> str:
    return str(error).strip() or type(error).__name__


def first_line(error: BaseException) -> str:
    """What fits of a library's error in a one-line message."""
    return whole_message(error).splitlines()[0]
