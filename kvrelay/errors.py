"""The error that commands report to their user, and messages made from other errors."""


class SetupError(Exception):
    """A command cannot go on, for a reason that its user can fix.

    The command line prints the message, without a traceback.
    """


def whole_message(error: BaseException) -> str:
    """An error's message, or its class's name if it has none."""
    return str(error).strip() or type(error).__name__


def first_line(error: BaseException) -> str:
    """The first line of a library's error, for use in a one-line message."""
    return whole_message(error).splitlines()[0]
