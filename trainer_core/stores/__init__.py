"""Files and folders on a local disk or in a bucket, behind the one interface `StorePath`."""

import os

from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.paths import Changed, LocalPath, StorePath
from trainer_core.stores.urls import is_url, parse_url

__all__ = ["Changed", "Location", "StorePath", "is_url", "store_path"]

Location = StorePath | str | os.PathLike[str]


def store_path(location: Location) -> StorePath:
    """Returns the `StorePath` for a local path or a URL. Raises UserError if the URL cannot be used."""
    if isinstance(location, StorePath):
        return location
    return BucketPath(parse_url(str(location))) if is_url(location) else LocalPath.at(location)
