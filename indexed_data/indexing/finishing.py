"""Writes a dataset's checksums and description, once its other files are complete."""

from dataclasses import replace
from pathlib import Path

from indexed_data.checksums import write_checksums
from indexed_data.dataset import IndexedDataset
from indexed_data.description import Description
from indexed_data.digests import whole_digest
from indexed_data.prefix import files_of


def finish_dataset(prefix: Path, described: Description) -> Description:
    """`described` must have its counts and `bin_sha256`. The other hashes are added here."""
    files = files_of(prefix)
    write_checksums(files.bin, files.idx, described.bin_sha256, files.checksums)
    dataset = IndexedDataset(prefix)
    described = replace(
        described,
        dataset_fingerprint=dataset.fingerprint,
        origins_sha256=whole_digest(files.origins) if files.origins.exists() else "",
        idx_sha256=whole_digest(files.idx),
        has_checksums=True,
    )
    described.write(files.description)
    return described
