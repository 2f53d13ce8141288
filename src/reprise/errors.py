"""The errors that users are meant to read. Each message names a cause and a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class InvalidValue(ValueError):
    """A request field or a setting that cannot be used. `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflow(InvalidValue):
    """A prompt that leaves no room for an answer. Agents compact their history when they see it."""

    def __init__(self, message: str, field: str | None = None, sizes: tuple[int, int] = (0, 0)):
        super().__init__(message, field)
        self.sizes = sizes  # The prompt's tokens, or a lower bound, and the most that it may have.


class ModelError(ValueError):
    """A model that cannot be found, read or run."""


class GenerationError(RuntimeError):
    """A valid request that could not be answered."""


class Unsatisfiable(GenerationError):
    """A request whose own constraints leave it no way to go on."""


@contextmanager
def blaming_model(path: object) -> Iterator[None]:
    """A bad value that is found meanwhile is a fault of that model's files."""
    try:
        yield
    except InvalidValue as error:
        raise ModelError(f"Cannot run the model of {path}: {error}") from error
