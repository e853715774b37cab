"""The URLs of objects in buckets."""

import re
from importlib.util import find_spec
from pathlib import PosixPath

from trainer_core.errors import UserError, how_to_install

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/+(.*)", re.S)  # as a plain Path, it has lost a slash
_PACKAGES = {"s3": ("obstore", "boto3"), "gs": ("obstore",), "az": ("obstore",)}


class Url(PosixPath):
    """A URL for the places where the API promises a `Path`. Unlike a plain one, it keeps both slashes."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)


def is_url(location: object) -> bool:
    return bool(_URL.fullmatch(str(location)))


def parse_url(text: str) -> Url:
    scheme, key = text.partition(":")[0], text.partition(":")[2].strip("/")
    if scheme not in _PACKAGES:
        raise UserError(f"{scheme}:// is not supported; use s3://, gs:// or az://, or a local path")
    if not re.fullmatch(r"[\w.-]+", key.partition("/")[0]) or {"", ".", ".."} & set(key.split("/")):
        advice = "credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or your provider's variables"
        raise UserError(f"write a URL as {scheme}://BUCKET/PATH, with no `..` or doubled slash; {advice}")
    for package in _PACKAGES[scheme]:
        if find_spec(package) is None:
            raise UserError(f"{scheme}:// needs the {package} package; {how_to_install(package)}")
    return Url(f"{scheme}:/{key}")
