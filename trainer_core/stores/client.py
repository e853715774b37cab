"""Requests to a bucket. obstore retries each one for some seconds, and this module decides when to give up."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.stores import s3
from trainer_core.stores.paths import Changed
from trainer_core.stores.urls import Url

T = TypeVar("T")
deadline = 20.0
"""The seconds of failures after which a request gives up. A run raises it, once the bucket has answered."""
_shorter = ContextVar("deadline", default=float("inf"))
_REFUSED_TRIES, _RENEWAL_SECONDS, _NOTE_AFTER = 3, 60.0, 10.0
_VARIABLES = {
    "s3:": "AWS_ENDPOINT_URL and the credentials",
    "gs:": "GOOGLE_APPLICATION_CREDENTIALS",
    "az:": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or the other credentials",
}
_answered = set[tuple[str, ...]]()
_outages: dict[tuple[str, ...], tuple[float, float]] = {}
"""The first and the latest failure of each bucket since it last answered. Requests in a row share one deadline."""
_noted_at, _first_process = -float("inf"), 0


class Unavailable(RunError):
    """Raised when an outage of the store has lasted until the deadline."""


@contextmanager
def giving_up_after(seconds: float) -> Iterator[None]:
    token = _shorter.set(seconds)
    try:
        yield
    finally:
        _shorter.reset(token)


def request(url: Url, call: Callable[[Any], T], is_slow: bool = False) -> T:
    """Calls `call` with the obstore client of the URL's bucket. `is_slow` gives the store minutes to reply."""
    from obstore import exceptions

    global _noted_at
    _check_not_forked()
    began, bucket = time.monotonic(), url.parts[:2]
    if began < (outage := _outages.get(bucket, (began, began)))[1] + _NOTE_AFTER:
        began = min(began, outage[0])
    for tries in count(1):
        try:
            result = call(_client(*bucket, is_slow))
            _answered.add(bucket)
            _outages.pop(bucket, None)
            return result
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise Changed(url) from None
        except (exceptions.BaseError, FileNotFoundError) as error:
            waited, kind, cause = time.monotonic() - began, *_classified(error)
        _outages.update({bucket: (began, time.monotonic())} if kind == "outage" else {})
        if kind == "missing":
            raise FileNotFoundError(2, "No such file", str(url))
        if kind == "no bucket":
            raise UserError(f"there is no bucket {bucket[1]}; create it, or check the URL and the store's endpoint")
        if kind == "settings" and bucket not in _answered:
            raise UserError(f"cannot use {url} ({cause}); check {_VARIABLES[bucket[0]]}")
        if kind in ("permanent", "settings"):
            raise RunError(f"the store cannot serve {url} ({cause}); check its endpoint and settings")
        if kind in ("refused", "expired"):
            may_be_renewed = kind == "expired" and bucket in _answered and waited < _RENEWAL_SECONDS
            if tries >= _REFUSED_TRIES and not may_be_renewed:
                raise UserError(f"cannot use {url} ({cause}); check the credentials, their permissions and the clock")
            s3.session.cache_clear()  # credentials are looked up again
            _client.cache_clear()
        elif waited > min(deadline, _shorter.get()):
            raise Unavailable(f"requests for {url} have failed for {waited:.0f} s ({cause}); check the object store")
        if waited > _NOTE_AFTER and time.monotonic() - _noted_at > 60:
            _noted_at = time.monotonic()
            tell(f"note: the store does not answer ({cause}); trying again")
        time.sleep(min(0.2 * tries, 2))
    raise AssertionError


def _classified(error: Exception) -> tuple[str, str]:
    """Returns the kind of a failure, and its cause in words. obstore gives the HTTP status only in its message."""
    text, _, details = str(error).partition("\n\nDebug source")
    reply = re.search(r"status code: ((\d+) [^:]*)", text)
    status, fields = int(reply[2]) if reply else 0, dict(re.findall(r"<(Code|Message)>([^<]*)<", text))
    code = fields.get("Code", "")
    # The rest of a reply may repeat the credentials.
    cause = ", ".join([reply[1], *fields.values()]) if reply else text.rpartition(" - ")[2][:300]
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return "no bucket", cause
    if status in (408, 429, 500, 502, 503, 504) or code in ("RequestTimeout", "IncompleteBody", "NoSuchUpload"):
        return "outage", cause
    if status == 404 or isinstance(error, FileNotFoundError):
        return "missing", cause
    if re.search("Expired|Skewed|TokenRefresh", code) or (not status and "Unauthenticated" in details):
        return "expired", cause
    if status in (400, 401, 403):
        return "refused", cause
    if not status and re.search("HttpError|InternalError|SlowDown", details):
        return "outage", ": ".join(
            [cause, *re.findall(r'(?<=message: ")[^"]+|TimedOut|InvalidCertificate', details)[-1:]]
        )
    return "permanent" if status else "settings", cause


@cache
def _client(scheme: str, bucket: str, is_slow: bool) -> Any:
    from obstore.store import from_url

    backoff = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1)}
    retries: Any = {"max_retries": 6, "backoff": backoff, "retry_timeout": timedelta(seconds=180 if is_slow else 4)}
    options: Any = {"allow_http": True, "timeout": "15m", "read_timeout": "2m" if is_slow else "5s"}
    own = s3.settings(bucket, options) if scheme == "s3:" else {}
    return from_url(f"{scheme}//{bucket}", client_options=options, retry_config=retries, **own)


def _check_not_forked() -> None:
    """obstore's threads do not survive a fork, so a request from a forked process would never return."""
    global _first_process
    if (_first_process := _first_process or os.getpid()) != os.getpid():
        raise RunError("a forked process cannot use a bucket if its parent has; use multiprocessing's `spawn` method")
