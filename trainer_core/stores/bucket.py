"""The object store calls that we use. Each is retried while the store is slow or unreachable."""

import io
import time
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError

T = TypeVar("T")
_LONGEST_PAUSE = 2.0
_NOTE_AFTER = 10.0
_BLOCK = 1 << 18


class Entry(NamedTuple):
    size: int
    tag: str


class Changed(Exception):
    """Raised when a conditional write finds that the object is not in the expected state."""


class Bucket:
    """An S3 client with retries. Every key begins with the bucket's name."""

    patience = 20.0
    """Seconds of failures after which a call gives up. A run raises it, once the store has answered."""

    def __init__(self) -> None:
        import s3fs

        settings = {"retries": {"total_max_attempts": 1}, "connect_timeout": 5, "read_timeout": 15}
        self._files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=settings)
        self._files.retries = 1
        self._noted_at = -float("inf")

    @property
    def endpoint(self) -> str:
        return str(self._files.s3.meta.endpoint_url)

    def list(self, prefix: str) -> dict[str, Entry]:
        """Return every key that starts with `prefix`, with its size and ETag."""
        name, _, start = prefix.partition("/")
        found: dict[str, Entry] = {}
        more: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", prefix, Bucket=name, Prefix=start, **more)
            found |= {f"{name}/{one['Key']}": Entry(one["Size"], one["ETag"]) for one in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                return {key: entry for key, entry in found.items() if not key.endswith("/")}
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self._retried(key, lambda: self._files.cat_file(key, start=start, end=stop, max_concurrency=1)))

    def write(self, key: str, content: bytes, over: str | None) -> str:
        """Write an object if its ETag is `over`, or if it does not exist and `over` is None. Return the new ETag."""
        name, _, own = key.partition("/")
        condition = {"IfNoneMatch": "*"} if over is None else {"IfMatch": over}
        try:
            return str(self._call("put_object", key, Bucket=name, Key=own, Body=content, **condition)["ETag"])
        except (Changed, FileNotFoundError):
            # A try whose answer was lost may have gone through.
            if (entry := self.list(key).get(key)) and entry.size == len(content) and self.read(key) == content:
                return entry.tag
            raise Changed(key) from None

    def upload(self, path: Path, key: str) -> None:
        self._retried(key, lambda: self._files.put_file(str(path), key))

    def download(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._retried(key, lambda: self._files.get_file(key, str(path)))

    def copy(self, source: str, target: str) -> None:
        self._retried(source, lambda: self._files.cp_file(source, target))

    def delete(self, key: str) -> None:
        name, _, own = key.partition("/")
        self._call("delete_object", key, Bucket=name, Key=own)

    def _call(self, method: str, key: str, **arguments: Any) -> Any:
        return self._retried(key, lambda: self._files.call_s3(method, **arguments))

    def _retried(self, key: str, call: Callable[[], T]) -> T:
        from botocore.exceptions import NoCredentialsError, ParamValidationError

        began, pause = time.monotonic(), 0.1
        while True:
            try:
                return call()
            except (NoCredentialsError, ParamValidationError, PermissionError) as error:
                fix = "check the URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or your profile, and AWS_ENDPOINT_URL"
                raise UserError(f"cannot use s3://{key} ({error}); {fix}") from None
            except Exception as error:  # botocore, aiohttp and the system each raise their own
                _raise_if_final(key, error)
                if (waited := time.monotonic() - began) > self.patience:
                    raise RunError(
                        f"requests for s3://{key} have failed for {waited:.0f} s ({error}); check the object store"
                    ) from None
                if waited > _NOTE_AFTER and time.monotonic() - self._noted_at > 60:
                    self._noted_at = time.monotonic()
                    tell(f"note: the store does not answer ({error!s:.200}); trying again")
                time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))


def _raise_if_final(key: str, error: Exception) -> None:
    code = getattr(error.__cause__ or error, "response", None)
    code = code.get("Error", {}).get("Code") if isinstance(code, dict) else None
    if code == "NoSuchBucket":
        raise UserError(f"there is no bucket {key.partition('/')[0]}; create it, or check AWS_ENDPOINT_URL") from None
    if code == "PreconditionFailed":
        raise Changed(key) from None
    is_local = code is None and isinstance(error, OSError) and error.filename is not None
    if is_local or isinstance(error, FileNotFoundError):
        raise error


@cache
def bucket() -> Bucket:
    return Bucket()


class Ranges(io.RawIOBase):
    """An object as a file, of which only what is asked for is fetched."""

    def __init__(self, key: str, size: int, version: object) -> None:
        """`version` must differ if the object may have changed."""
        self._key, self._size, self._version, self._place = key, size, version, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        if (stop := min(self._place + len(view := memoryview(buffer).cast("B")), self._size)) <= self._place:
            return 0
        if (within := self._place % _BLOCK) + (count := stop - self._place) <= _BLOCK:
            content = _block(self._key, self._place - within, self._version)[within : within + count]
        else:
            content = bucket().read(self._key, self._place, stop)
        view[: len(content)], self._place = content, self._place + len(content)
        return len(content)


@lru_cache(32)
def _block(key: str, start: int, version: object) -> bytes:
    """A request costs more than these bytes do, and small tensors lie together."""
    return bucket().read(key, start, start + _BLOCK)
