"""Tracks another trainer's keys, each of which is converted, dropped with a reason, or refused."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from trainer_core.errors import Problem, nearest
from trainer_core.recipe.convert.draft import Draft

Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Section = dict[str, Any]


class Keys:
    """The keys of one mapping that have not been read yet. An empty value counts as absent, as in both trainers."""

    def __init__(self, values: Mapping[str, Any], file: Path, within: "Keys | None" = None, name: str = "") -> None:
        self._left = {str(key): value for key, value in values.items() if value not in (None, "", [], {})}
        self._known: set[str] = set()
        self._file = file
        self._under: str = f"{within._under}{name}." if within else ""
        self.draft: Draft = within.draft if within else Draft()
        self.problems: list[Problem] = within.problems if within else []

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        self._known.add(key)
        if key not in self._left:
            return default
        try:
            return TypeAdapter(kind).validate_python(self._left.pop(key))
        except ValidationError as error:
            self.fault(key, error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, "))
            return default

    def inner(self, name: str, values: Mapping[str, Any] | None = None) -> "Keys":
        return Keys(self.take(name, Section, {}) if values is None else values, self._file, self, name)

    def carry(self, key: str, kind: Any, ours: str, default: Any = None) -> Any:
        """Copy a key's value unchanged to the recipe key `ours`."""
        origin = self.origin(key)
        if (value := self.take(key, kind, default)) is not None:
            self.draft.set(ours, value, origin)
        return value

    def origin(self, key: str) -> str:
        """Say where a key's value comes from, for a comment. Call it before `take`."""
        return key if key in self._left else f"the default of {key}"

    def note(self, key: str, why: str) -> None:
        self.draft.dropped[self._under + key] = why

    def drop(self, patterns: str, why: str) -> None:
        for key in self._matching(patterns):
            del self._left[key]
            self.note(key, why)

    def fault(self, key: str, message: str) -> None:
        self.problems.append(Problem(message, self._under + key))

    def lacks(
        self, key: str, feature: str, fix: str = "remove the key to convert the rest without this feature"
    ) -> None:
        self.fault(key, f"a recipe has no {feature}; {fix}")

    def refuse(self, features: Mapping[str, str]) -> None:
        """Refuse the keys of each unsupported feature in `features`, unless their value turns the feature off."""
        for feature, patterns in features.items():
            for key in self._matching(patterns):
                if self._left.pop(key):
                    self.lacks(key, feature)

    def finish(self, reasons: Mapping[str, str] | None = None) -> None:
        """Drop all remaining keys. `reasons` maps each reason to the patterns of its keys."""
        for why, patterns in (reasons or {}).items():
            self.drop(patterns, why)
        for key in self._left:
            guess = nearest(key, self._known, cutoff=0.85)
            self.note(key, "a recipe has no such key" + (f"; did you mean {guess}?" if guess else ""))
        self._left = {}

    def find(self, path: str) -> Path | None:
        """Look for a relative path in the working directory, and then in each folder above the config."""
        places = (Path(), *self._file.absolute().parents)
        return next((found for place in places if exists(found := place / path)), None)

    def read_json(self, key: str, file: Path) -> Section | None:
        """Return the JSON object in a file that `key` names. If there is none, report that against the key."""
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, TypeError, ValueError, RecursionError) as error:
            self.fault(key, f"cannot read {file} as a JSON object ({error}); fix the file")
            return None

    def _matching(self, patterns: str) -> list[str]:
        self._known.update(pattern for pattern in patterns.split() if "*" not in pattern)
        return [key for key in self._left if any(fnmatchcase(key, pattern) for pattern in patterns.split())]


def exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a name that is too long, or a folder that we may not read
        return False
