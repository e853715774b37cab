"""Seeds derived from names, so that no random state depends on what ran before."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Return a 32-bit seed that depends only on the text of `parts`, and so is the same on every rank and machine.

    For example, `derive_seed(recipe.seed, "noise", step)` gives each step its own seed, which a resume repeats.
    """
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "little")
