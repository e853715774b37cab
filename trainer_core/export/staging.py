"""Gives an export its final name only once it is complete."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_core.errors import UserError
from trainer_core.files import publish, scratch_beside, unused_name, whole_folder


def names_a_file(output: Path) -> bool:
    return output.suffix.lower() == ".gguf" and not output.is_dir()


@contextmanager
def staged(output: Path, files: dict[str, Path]) -> Iterator[Path]:
    """Yields a scratch folder. On success, moves its files to `output` and records their final paths in `files`."""
    if not names_a_file(output):
        with whole_folder(place := output.resolve()) as scratch:
            yield scratch
        files |= {file.relative_to(place).as_posix(): file for file in sorted(place.rglob("*")) if file.is_file()}
        return
    (scratch := scratch_beside(output)).mkdir(parents=True)
    try:
        yield scratch
        if output.exists():
            raise UserError(f"{output} was created by something else during the export; give --output a new name")
        plain, own = output.with_name("Modelfile"), output.with_suffix(".Modelfile")
        files |= {output.name: output, "Modelfile": unused_name(own) if plain.exists() else plain}
        for name, path in files.items():
            publish(scratch / name, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
