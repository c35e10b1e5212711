"""The exceptions that opkiln raises."""


class Error(Exception):
    """The base of every opkiln error."""


class ArgumentError(Error, ValueError):
    """A call that its op's spec does not allow. Nothing was launched."""


class DeviceError(Error):
    """A device or its driver could not do what was asked."""


class UnsupportedError(DeviceError):
    """A valid call that needs something which its device lacks. Nothing was launched."""
