"""Reads rows from files or a Hugging Face dataset, and applies `data.transform`. The checks do not import torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from indexed_data.errors import DataError
from indexed_data.prefix import names_dataset
from indexed_data.readers import Place, ReadOptions, Row, read_rows
from indexed_data.readers.fields import loosely
from indexed_data.readers.records import BadRow, ExactObject
from indexed_data.sources import find_files, matching_files, nothing_found, state_of
from trainer_core.data.examples.columns import Watched
from trainer_core.data.examples.fields import COLUMNS
from trainer_core.data.examples.keys import key_of
from trainer_core.data.examples.transform import Transform
from trainer_core.data.shards.finding import find_shards
from trainer_core.model.prompt_format import PLACEHOLDER
from trainer_core.recipe.data import Corpus, Data
from trainer_core.recipe.hub_datasets import PREFIX, names_hub_dataset, open_dataset
from trainer_core.recipe.values import expand_path


def check_source(path: str) -> None:
    if names_hub_dataset(path):
        return
    if find_shards([path]) or names_dataset(path := expand_path(path)):
        raise DataError(f"{path} is indexed for pretraining. Name the raw files that it was made from.")
    if (Path(path) / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(str(inner) for inner in Path(path).iterdir() if inner.is_dir()))
        raise DataError(f"{path} holds several splits. Name one: {splits}.")
    if next(matching_files(path), None) is None:
        raise nothing_found(path)


class RowReader:
    """Reads the rows of one source."""

    def __init__(self, corpus: Corpus, data: Data, fields: Sequence[str] = ()) -> None:
        data.check_split()
        named = (data.fields if corpus.fields is None else corpus.fields).values()
        self._transform = Transform(data.transform) if data.transform else None
        self._max_rows = data.max_rows
        self._columns = tuple(dict.fromkeys((*named, *fields, *COLUMNS)))
        template = corpus.prompt_template or data.prompt_template or ""
        paths = [*named, *PLACEHOLDER.findall(template), corpus.field or ""]
        self._picked_from = {loosely(path.partition(".")[0]) for path in paths if "." in path}
        self._options = ReadOptions(**data.reading(corpus))
        self._datasets = {path: open_dataset(path) for path in corpus.path if path.startswith(PREFIX)}
        self._files = find_files([expand_path(path) for path in corpus.path if path not in self._datasets])

    def identity(self) -> list[Any]:
        """Returns a cache key that changes whenever the rows could change."""
        transform = self._transform and self._transform.identity()
        datasets = {name: dataset._fingerprint for name, dataset in self._datasets.items()}
        files = [list(map(str, self._files)), state_of(self._files)]
        return [*files, datasets, asdict(self._options), transform, self._max_rows]

    def folders(self) -> list[str]:
        """Returns the folders that the rows' relative paths start from."""
        return [str(path.absolute().parent) for path in (*self._files, *map(Path, self._datasets))]

    def files_read(self) -> set[Path]:
        """Returns the other files that `data.transform` used. Call it after the rows have been read."""
        return self._transform.files_read() if self._transform else set()

    def rows(
        self, on_bad: Callable[[DataError], object], on_dropped: Callable[[], object]
    ) -> Iterator[tuple[Row, int]]:
        """Yields each row with the hash of the file's row that it was made from."""
        for row, origin in self._transformed(on_bad, on_dropped):
            if row.place.unit == "row":  # a row from Parquet or Arrow
                own = (item for item in row.fields.items() if loosely(str(item[0])) not in self._picked_from)
                row.fields.update({name: _without_nulls(value) for name, value in own})
            yield row, origin

    def _transformed(
        self, on_bad: Callable[[DataError], object], on_dropped: Callable[[], object]
    ) -> Iterator[tuple[Row, int]]:
        for row in islice(self._read(on_bad), self._max_rows):
            origin = key_of(dict(row.fields))
            if self._transform is None:
                yield row, origin
                continue
            self._transform.load()
            given = Watched(row.fields)
            try:
                made = self._transform(given)
            except Exception as error:
                on_bad(row.place.error(f"data.transform raised {error!r}. Fix it, or return None for such rows."))
                continue
            made = [] if made is None else made if isinstance(made, list) else [made]
            if not all(isinstance(fields, Mapping) for fields in made):
                on_bad(row.place.error("data.transform must return a dict, a list of them, or None to drop the row."))
            elif not made:
                on_dropped()
            else:
                for fields in map(dict, made):
                    # A column that the transform read and passed on is the user's own, whatever its name.
                    own = (name for name in given.read if fields.get(name) is row.fields.get(name))
                    yield Row(Watched(fields, own), row.place), origin

    def _read(self, on_bad: Callable[[DataError], object]) -> Iterator[Row]:
        for path in self._files:
            yield from read_rows(path, self._options, columns=self._columns, on_bad=on_bad)
        for name, dataset in self._datasets.items():
            for number, fields in enumerate(_rows_of(dataset), 1):
                place = Place(Path(name), number, "row")
                if isinstance(fields, BadRow):
                    on_bad(place.error(fields))
                else:
                    yield Row(fields, place)


def _rows_of(dataset: Any) -> Iterator[dict[str, Any] | BadRow]:
    """JSON columns are decoded here, since the parser of `datasets` reads 0.3 as 0.30000000000000004. Images stay
    bytes, so that a damaged one is a bad row."""
    from datasets.features.features import require_decoding

    from indexed_data.readers.arrow_values import decoded, decoders_for

    decoders, names = decoders_for(dataset.features.arrow_schema), dataset.column_names
    if not (raw := [name for name in names if name in decoders or require_decoding(dataset.features[name])]):
        yield from dataset
        return
    others = iter(dataset.remove_columns(raw))
    for batch in dataset.select_columns(raw).with_format("arrow").iter(128):
        for stored in batch.to_pylist():
            row = next(others, {}) | stored
            yield decoded(decoders, {name: row[name] for name in names})


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column all the keys that any of them has."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        keeps_nulls = isinstance(value, ExactObject)
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None or keeps_nulls}
    return value
