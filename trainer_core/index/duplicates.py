"""Finds duplicates with datatrove's MinHash stages: each band is searched alone, and the pairs are then clustered.

Band 0 is a hash of the whole text, and the others are MinHash's. Each band's distinct signatures stay in the corpus's
`signatures/`, so that an `--append` also removes the copies of earlier documents.
"""

import os
import resource
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np

from trainer_core.index.job import IndexJob, local_copies
from trainer_core.index.planning import Unit
from trainer_core.stores.scratch import scratch_folder

BANDS = {"exact": 1, "near": 15}
SIGNATURES = "signatures"
_HASHES = 8
_RECORD = np.dtype([("hashes", "<u4", _HASHES), ("document", "<u4")])


def minhash_config(bands: int = BANDS["near"] - 1) -> Any:
    from datatrove.pipeline.dedup import MinhashConfig
    from datatrove.utils.hashing import HashConfig
    from datatrove.utils.text import TextNormConfig

    # By default every number counts as 0, which would make any two tables of figures duplicates.
    # datatrove's other hash needs an older xxhash than `datasets` installs.
    return MinhashConfig(
        5, bands, _HASHES, norm_config=TextNormConfig(norm_numbers=False), hash_config=HashConfig(32, "sha1")
    )


def quiet_datatrove() -> None:
    from datatrove.utils.logging import logger

    logger.remove()


class SignatureWriter(ExitStack):
    """Writes a unit's signatures as datatrove stores them: a sorted file for each band."""

    def __init__(self, folder: Path, unit: Unit) -> None:
        super().__init__()
        self._folder, self._name, self._documents = folder, _signature_file(unit), 0
        self._files: list[Any] = []

    def add(self, signatures: Sequence[bytes]) -> None:
        if not signatures or not signatures[0]:
            return
        bands = np.frombuffer(b"".join(signatures), "<u4").reshape(len(signatures), -1, _HASHES)
        for band in range(len(self._files), bands.shape[1]):
            (path := self._folder / f"band-{band:02d}" / self._name).parent.mkdir()
            self._files.append(self.enter_context(path.open("w+b")))
        records = np.empty(len(bands), _RECORD)
        records["document"], self._documents = self._documents + np.arange(len(bands)), self._documents + len(bands)
        for band, file in enumerate(self._files):
            records["hashes"] = bands[:, band]
            file.write(records.data)

    def finish(self) -> None:
        for file in self._files:
            file.seek(0)
            records = np.frombuffer(file.read(), _RECORD)
            file.seek(0)
            file.write(records[np.lexsort(records["hashes"].T[::-1])].data)
        self.close()


def search_band(job: IndexJob, units: Sequence[Unit], band: int, key: str) -> None:
    """Writes the pairs of documents that agree in one band. `units` are those that have kept a document."""
    from datatrove.pipeline.dedup import MinhashDedupBuckets

    quiet_datatrove()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # it opens every unit's file at once
    name, kept = f"band-{band:02d}", job.output / SIGNATURES / f"band-{band:02d}"
    earlier = [kept / file for file in kept.names() if file < f"{job.earlier.units:05d}"]
    with (
        local_copies([job.work / name / _signature_file(unit) for unit in units]) as signatures,
        local_copies(earlier) as index,
        scratch_folder() as scratch,
    ):
        for folder, target in ((signatures, "signatures"), (index, "index")):
            (scratch / target).mkdir()
            folder.rename(scratch / target / "bucket_000")
        folders = (str(scratch / one) for one in ("signatures", "pairs", "index"))
        MinhashDedupBuckets(*folders, minhash_config(1), False, "new", lines_to_buffer=256).run()
        with job.writing(kept) as folder:
            shutil.move(scratch / "index/bucket_000/new_00.minhash.index", folder / f"{job.earlier.units:05d}.index")
        with job.writing(job.work) as folder:
            shutil.move(scratch / "pairs/00000_00.dups", folder / f"{name}.dups")
    job.record(name, key, True)


def cluster(job: IndexJob, key: str) -> None:
    """Keeps one document of each group of duplicates, and lists the others by unit in `duplicates/`."""
    from datatrove.pipeline.dedup import MinhashDedupCluster

    quiet_datatrove()
    bands = BANDS[str(job.dedup)]
    with (
        local_copies([job.work / f"band-{band:02d}.dups" for band in range(bands)]) as pairs,
        job.writing(job.work / "duplicates") as folder,
    ):
        with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):  # its progress bar
            MinhashDedupCluster(str(pairs), str(folder), minhash_config(bands), lines_to_buffer=4096).run()
        copies = np.fromfile(pairs / "band-00.dups", "<u4").reshape(-1, 4)[:, 2:].astype(np.int64)
        exact, units = np.sort(copies[:, 0] << 32 | copies[:, 1]), []
        for file in sorted(folder.glob("*.remove")):
            documents, unit = np.fromfile(file, "<u4").astype(np.int64), int(file.stem)
            own = exact[slice(*exact.searchsorted([unit << 32, (unit + 1) << 32]))] & 0xFFFFFFFF
            np.stack([documents, np.isin(documents, own)], axis=1).astype("<u4").tofile(file)
            units.append(unit)
    job.record("clusters", key, units)


def duplicates_of(job: IndexJob, unit: Unit) -> np.ndarray:
    """Returns a row for each document to remove: its number in the unit, and whether it is an exact copy."""
    return np.frombuffer((job.work / "duplicates" / f"{unit.number:06d}.remove").read(), "<u4").reshape(-1, 2)


def _signature_file(unit: Unit) -> str:
    return f"{unit.number:05d}.minhash.sig"
