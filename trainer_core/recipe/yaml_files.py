"""Reads YAML, and checks its size and depth before anything is built from it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from trainer_core.errors import UserError, nearest

MOST_BYTES, MOST_LEVELS, MOST_VALUES = 4 << 20, 32, 200_000
_LONGEST_NUMBER = 100


class Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: YAML 1.1 takes 1e-4 for text, 010 for eight and 1:30 for ninety."""

    def construct_number(self, node: yaml.ScalarNode) -> int | str:
        text = node.value.replace("_", "")
        if ":" in text or len(text) > _LONGEST_NUMBER:
            return str(node.value)
        return int(text) if text.lstrip("+-").isdigit() else self.construct_yaml_int(node)


Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_number)
Loader.add_constructor("tag:yaml.org,2002:timestamp", Loader.construct_yaml_str)  # type: ignore[type-var]


def load_yaml(content: bytes | str, name: str) -> Any:
    check_limits(content, name)
    return yaml.load(content, Loader)


@contextmanager
def explaining_yaml(path: Path) -> Iterator[bytes]:
    """Yield the file's content, and turn errors in reading or parsing it into a UserError with advice."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UserError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for a recipe; name the YAML file")
        check_limits(content, str(path))
        yield content
    except OSError as error:
        guess = nearest(str(path), map(str, path.parent.glob("*.y*ml")), cutoff=0.8)
        fix = f"did you mean {guess}?" if guess else "give the path of a YAML file"
        raise UserError(f"cannot read the recipe {path}: {error.strerror}; {fix}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "indent with spaces" if "'\\t'" in str(error.problem) else "check the indents, brackets and quotes"
        if "\N{NO-BREAK SPACE}".encode() in content:
            fix = "the file has no-break spaces, as from a web page: make them plain ones"
        raise UserError(f"{path}:{line}: not valid YAML ({error.problem}); {fix}") from None
    except (yaml.YAMLError, ValueError):
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def check_limits(content: bytes | str, name: str) -> None:
    # libyaml is quick, but stops at limits of its own. The loader has better messages for all other errors.
    for parser in (getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader):
        with suppress(yaml.YAMLError, UnicodeError):
            return _count(yaml.parse(content, parser), name)


def _count(events: Iterable[yaml.Event], name: str) -> None:
    """Refuse too many values or levels. An alias counts as everything that it expands to."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and levels in each
    above: list[list[Any]] = [[None, 0, 0]]  # of each open collection: its anchor, the count at its start, its depth
    count = 0
    for event in events:
        level = len(above) - 1
        if isinstance(event, yaml.CollectionStartEvent):
            above.append([event.anchor, count, level := level + 1])
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, deepest = above.pop()
            anchors[anchor], level = (count - start, deepest - level + 1), deepest
        elif isinstance(event, yaml.AliasEvent):
            values, levels = anchors.get(event.anchor, (1, 0))
            count, level = count + values, level + levels
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1 + len(event.value) // 100, 0)
            count += anchors[event.anchor][0]
        above[-1][2] = max(above[-1][2], level)
        if level > MOST_LEVELS or count > MOST_VALUES:
            fault = f"{MOST_LEVELS} levels" if level > MOST_LEVELS else f"{MOST_VALUES:,} values, with its aliases"
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UserError(f"{name}:{line}: a recipe may have at most {fault}; simplify it")
