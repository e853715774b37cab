"""The `pieces` of a tensor in a manifest. Evenly spaced ones are stored as one, so their number need not grow with the
ranks'."""

import re
from collections.abc import Iterable, Iterator
from operator import add, sub
from typing import Any

from trainer_core.model.weights.slices import Box, Flat, Region, Shape

Piece = dict[str, Any]


def file_of(rank: int, mark: str = "") -> str:
    return f"rank-{rank:05d}{mark}.safetensors"


def region_to_json(region: Region) -> dict[str, Any]:
    if isinstance(region, Flat):
        return {"flat": [region.start, region.stop]}
    return {"box": [list(region.offsets), list(region.sizes)]}


def region_from_json(piece: Piece) -> Region:
    return Flat(*piece["flat"]) if "flat" in piece else Box(*map(tuple, piece["box"]))


def as_runs(written: Iterable[tuple[Region, int, str]]) -> list[Piece]:
    """Returns the pieces for these regions, each with its writer and key. They have a `rank` in place of a `file`."""
    pieces: list[Piece] = []
    last: Any = None
    for form, start, rank, key, region in sorted((*_form_and_start(one), rank, key, one) for one, rank, key in written):
        is_alike = last is not None and last[:2] == (form, key)
        steps = {"ranks": rank - last[3], "offsets": list(map(sub, start, last[2]))} if is_alike else {}
        repeats = pieces[-1].get("repeats", {"count": 1, **steps}) if is_alike else None
        if repeats and steps.items() <= repeats.items():
            pieces[-1]["repeats"] = repeats | {"count": repeats["count"] + 1}
        else:
            pieces.append({"rank": rank, "key": key, **region_to_json(region)})
        last = form, key, start, rank
    return pieces


def with_files(piece: Piece, mark: str) -> Piece:
    named = {"file": file_of(piece["rank"], mark)} | {key: value for key, value in piece.items() if key != "rank"}
    if "copies" in piece:
        named["copies"] = {str(rank): file_of(rank, mark) for rank in piece["copies"]}
    return named


def pieces_over(pieces: Iterable[Piece], shape: Shape, region: Region) -> Iterator[tuple[Region, str, str]]:
    """Yields the region, file and key of each stored piece that overlaps `region`."""
    wanted = region.boxes(shape)
    for piece in pieces:
        first, repeats = region_from_json(piece), piece.get("repeats")
        for number in _numbers_near(first, repeats, region, wanted) if repeats else [0]:
            held, file = _repeated(first, piece["file"], repeats, number) if number else (first, piece["file"])
            if any(box.overlap(other) for box in held.boxes(shape) for other in wanted):
                yield held, file, piece["key"]


def _form_and_start(region: Region) -> tuple[tuple[bool, Shape], Shape]:
    if isinstance(region, Flat):
        return (True, (region.numel,)), (region.start,)
    return (False, region.sizes), region.offsets


def _numbers_near(first: Region, repeats: Any, region: Region, boxes: list[Box]) -> list[int]:
    """Narrows a run to the pieces that may overlap a region, so that a rank does not go through every rank's."""
    if isinstance(first, Flat) and isinstance(region, Box):
        return list(range(repeats["count"]))
    (_, sizes), start = _form_and_start(first)
    found = set[int]()
    for (_, lengths), begin in map(_form_and_start, [region] if isinstance(first, Flat) else boxes):
        low, high = 0, repeats["count"]
        for at, size, step, edge, length in zip(start, sizes, repeats["offsets"], begin, lengths, strict=True):
            if step > 0:
                low, high = max(low, (edge - at - size) // step + 1), min(high, -((at - edge - length) // step))
        found.update(range(low, high))
    return sorted(found)


def _repeated(first: Region, file: str, repeats: Any, number: int) -> tuple[Region, str]:
    file = re.sub(r"\d+", lambda rank: f"{int(rank[0]) + number * repeats['ranks']:05d}", file, count=1)
    shifts = [number * step for step in repeats["offsets"]]
    if isinstance(first, Flat):
        return Flat(first.start + shifts[0], first.stop + shifts[0]), file
    return Box(tuple(map(add, first.offsets, shifts)), first.sizes), file
