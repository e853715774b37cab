"""The one exception that this package raises for problems that a user can fix."""


class DataError(Exception):
    """Raised for bad data or data settings. The message says where the problem is and how to fix it."""
