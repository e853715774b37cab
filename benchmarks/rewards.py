"""A reward that costs nothing, and differs within every group, so that no contender can leave an answer out."""

import zlib
from typing import Any


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
