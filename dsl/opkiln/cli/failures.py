"""How a command says that it cannot go on."""

from opkiln_runtime import Error


class UsageError(Exception):
    """The command line itself is wrong: exit status 2."""


class CommandError(Error):
    """A file or a name that the command line gives is at fault: exit status 1."""
