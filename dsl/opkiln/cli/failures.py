"""How a command says that it cannot go on."""

from opkiln.diagnostics import SpecError
from opkiln_runtime import Error


class UsageError(Exception):
    """The command line itself is wrong: exit status 2."""


class CommandError(Error):
    """A file or a name that the command line gives is at fault: exit status 1."""


def describe(error: Exception) -> str:
    """What the user reads in place of a traceback."""
    match error:
        case SpecError():
            return str(error)
        case Error() | IndexError():
            return f"error: {error}"
        case OSError(filename=str() as path):
            return f"error: {path}: {error.strerror}"
        case OSError():
            return f"error: {error}"
        case MemoryError():
            return f"error: out of memory. {error}".strip()
    return f"internal error: {type(error).__name__}: {error}\nThis is a bug; OPKILN_TRACEBACK=1 shows where it arose."
