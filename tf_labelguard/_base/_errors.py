"""Errors shared by the library and the command line."""


class InputError(ValueError):
    """A file or argument that the user can mend. The message names the cause and the cure."""


class LimitExceeded(Exception):
    """A measured leak is over the user's limit. The command line exits with 1."""
