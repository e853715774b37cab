"""The one exception that this package raises for problems that a user can fix."""


class DataError(Exception):
    """Bad data or data settings. The message names the place and the fix, and needs no traceback."""
