"""Errors that the user is told of. Each message names the cause."""


class ConfigError(Exception):
    """The settings, or the model they name, cannot be used."""


class InputError(Exception):
    """A request cannot be served. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class TooLargeError(InputError):
    """A recording is over a configured limit."""


class UnknownModelError(InputError):
    """A request names a model that is not being served."""


class EmptyCommitError(InputError):
    """A live session was asked to end a turn that has no audio."""


class ServiceError(Exception):
    """The service could not answer a request that was in order."""


class BusyError(ServiceError):
    """The same request is worth sending again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverloadedError(BusyError):
    """A queue is full."""


class UnavailableError(BusyError):
    """A deployment has had no replica for too long."""


class GaveUpError(ServiceError):
    """Replicas died under this request again and again, so it may be what kills them."""
