"""Exception classes whose messages are displayed to users."""


class WsmialError(Exception):
    """An error that the user can fix. Its message names the cause and the fix."""


class PhotoError(WsmialError):
    """An error that affects a single photo.

    Attributes:
        retryable: Whether a later attempt can succeed, as after an incomplete download.
    """

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class DamagedFileError(WsmialError):
    """A stored file cannot be parsed."""


class NewerFormatError(WsmialError):
    """A stored file has a newer format version than this release supports."""
