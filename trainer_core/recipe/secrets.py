"""Keeps passwords and keys out of what a run stores and sends."""

import os
import re
from typing import Any

_OWNERS = "api|access|auth|secret|private|bearer|refresh|session|client|account|license|wandb|hf|hub|slack|bot|github"
_SECRET_KEY = re.compile(
    rf"^(key|token|auth|pass|sig)$|({_OWNERS})_?(key|token)(_?id)?$|_pass$"
    r"|(secret|password|passwd|pwd|passphrase|credentials?|authorization|cookie|signature|webhook(_?url)?)$"
)
# Anywhere else these could be a column's name or a token of the vocabulary.
_ANY_KEY = re.compile(r"(key|token)$")
_SECTIONS_WITH_ACCOUNTS = ("observers", "callbacks", "backends")
_ADDRESS = re.compile(r"(?<=://)\S+")
_LOGIN = re.compile(r"^(?:[^/:@]*:(?!\d+(?:/|$)).*|[^/?#]*)@")
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.-]+)=[^&;#'\"]*[&;]?")


def without_secrets(value: Any, any_key: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: without_secrets(item, any_key or key in _SECTIONS_WITH_ACCOUNTS)
            for key, item in value.items()
            if isinstance(item, bool) or not _is_secret(str(key), any_key and isinstance(item, str))
        }
    if isinstance(value, list):
        return [without_secrets(item, any_key) for item in value]
    return _ADDRESS.sub(_bare_address, value) if isinstance(value, str) else value


def text_without_secrets(text: str) -> str:
    """Return `text` without the credentials in its URLs, and without the values of secret environment variables.

    Use it before you show or store a message from another program.
    """
    for name, value in os.environ.items():
        if len(value) >= 8 and name != "PWD" and name != "OLDPWD" and _is_secret(name, any_key=True):
            text = text.replace(value, f"${name}")
    return _without_parameters(_ADDRESS.sub(_bare_address, text))


def _is_secret(key: str, any_key: bool) -> bool:
    plain = re.sub(r"[-. ]", "_", key).lower()
    return bool(_SECRET_KEY.search(plain) or (any_key and _ANY_KEY.search(plain)))


def _bare_address(found: re.Match[str]) -> str:
    address = _LOGIN.sub("", found[0])
    bare = _without_parameters(address)
    return address if bare == address else bare.rstrip("?&;#")


def _without_parameters(text: str) -> str:
    return _PARAMETER.sub(lambda found: "" if _is_secret(found[1], any_key=True) else found[0], text)
