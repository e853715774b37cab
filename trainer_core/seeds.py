"""Seeds derived from names, so that no random state depends on what ran before."""

import hashlib


def derive_seed(*parts: object) -> int:
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "little")
