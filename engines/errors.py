"""Errors that the user can mend. Each message names the cause."""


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
