"""The errors that mmreplay raises. Each also derives from the built-in that a caller would expect."""


class Error(Exception):
    """The base of every error of this library."""


class SchemaError(Error, ValueError):
    """A value, an argument or a store does not fit what was declared."""


class NotEnoughData(Error, ValueError):
    """The buffer holds nothing that the call could draw."""


class LockedError(Error, OSError):
    """Another handle holds a lock that the call needs."""


class CorruptError(Error, OSError):
    """A file of the store is damaged or missing."""


class DatasetError(Error, ValueError):
    """A dataset to import is damaged or ambiguous, or a store does not fit the format to export."""


class MissingLibraryError(Error, ModuleNotFoundError):
    """An optional library is not installed."""


class NotAStoreError(Error, FileNotFoundError):
    """The path holds no store."""


class MovedError(Error, OSError):
    """A folder that is in use was moved, deleted or replaced."""


class StoreExistsError(Error, FileExistsError):
    """The path is taken."""


class ReadOnlyError(Error, PermissionError):
    """The handle may not write."""


class ClosedError(Error, ValueError):
    """The handle is closed."""


class WaitError(Error, TimeoutError):
    """The other side did not catch up in time."""


class GoneError(Error, KeyError):
    """An id names nothing that is live."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes
