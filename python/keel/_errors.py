"""An exception for each keel_status."""


class KeelError(Exception):
    """The base of Keel's exceptions.

    `field` names the option at fault, if one is, and `status` is the keel_status of keel.h.
    """

    status = -1

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class InvalidArgumentError(KeelError, ValueError):
    """An option, prompt or message is wrong, or past a limit."""

    status = 1


class ModelFileError(KeelError, OSError):
    """A model cannot be found or downloaded, or is damaged."""

    status = 2


class UnsupportedError(KeelError):
    """Valid, but not implemented, or not available on this machine."""

    status = 3


class OutOfMemoryError(KeelError, MemoryError):
    """The host or the GPU has too little memory."""

    status = 4


class DeviceError(KeelError):
    """The device failed."""

    status = 5


class NotFiniteError(KeelError):
    """The model gave NaN or infinite logits."""

    status = 6


BY_STATUS = {kind.status: kind for kind in KeelError.__subclasses__()}
