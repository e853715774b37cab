"""URLs, and the local paths that stand for them. Such a path ends with its URL, so either gives the other."""

import re
from importlib.util import find_spec
from pathlib import Path

from indexed_data.streams import with_addresses
from trainer_core.errors import UserError, how_to_install

_ADDRESS = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/+(.*)", re.S)  # as a Path, it has lost a slash


def is_address(path: object) -> bool:
    return bool(_ADDRESS.fullmatch(str(path)))


def key_of(address: object) -> str:
    """Return the `bucket/key` of an s3:// URL. Raise UserError if the URL is invalid or s3fs is missing."""
    found = _ADDRESS.fullmatch(str(address))
    assert found is not None
    scheme, key = found[1], found[2].rstrip("/")
    if scheme != "s3":
        raise UserError(f"{scheme}:// is not supported; use s3://, with AWS_ENDPOINT_URL for a non-AWS store")
    if not re.fullmatch(r"[\w.-]+", key.partition("/")[0]) or {"", ".", ".."} & set(key.split("/")):
        raise UserError(
            "write a URL as s3://BUCKET/PATH, with no `..`; "
            "credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if find_spec("s3fs") is None:
        raise UserError(f"s3:// needs the s3fs package; {how_to_install('s3fs')}")
    return key


def address_of(path: Path | str) -> str:
    """Return the URL that `path` is a local copy of, or else `path` itself."""
    return with_addresses(str(path))
