"""Changes keys in a recipe's text, and keeps its comments and layout. Its sections must be in YAML's block style."""

import re

import yaml

from trainer_core.recipe.yaml_files import Loader

_COMMENT_COLUMN = 38


def with_key(text: str, key: str, value: str | int) -> str:
    """Sets a dotted key whose section exists. It takes the place of the old line, or of a commented-out one."""
    lines = text.splitlines()
    *_, name = key.split(".")
    section = _block(lines, key.rpartition(".")[0])
    assert section is not None, f"the recipe has no section for {key}"
    indent = "  " * key.count(".")
    line = f"{indent}{name}: {_written(value)}"
    commented = next((at for at in section if lines[at].startswith(f"{indent}# {name}: ")), None)
    if (old := _block(lines, key)) is not None:
        lines[old.start : old.stop] = [line]
    elif commented is not None:
        note = lines[commented].lstrip("# ").partition("  # ")[2]
        lines[commented] = f"{line:{_COMMENT_COLUMN - 2}}  # {note}" if note else line
    else:
        lines.insert(section.start + 1, line)
    return "\n".join(lines) + "\n"


def without_key(text: str, key: str) -> str:
    """Removes a dotted key, if it is there, with the comment lines just above it."""
    lines = text.splitlines()
    if (old := _block(lines, key)) is None:
        return text
    start = old.start
    while lines[start - 1].startswith("  " * key.count(".") + "#"):
        start -= 1
    return "\n".join(lines[:start] + lines[old.stop :]) + "\n"


def _block(lines: list[str], key: str) -> range | None:
    """The numbers of a key's line and of the lines that are indented under it."""
    block = range(len(lines))
    for depth, name in enumerate(key.split(".")):
        indent = "  " * depth
        start = next((at for at in block if lines[at].startswith(f"{indent}{name}:")), None)
        if start is None:
            return None
        stop = next((at for at in range(start + 1, block.stop) if not lines[at].startswith(f"{indent} ")), block.stop)
        block = range(start, stop)
    return block


def _written(value: str | int) -> str:
    """Format a value for YAML: unquoted if that reads back as the same value, and otherwise in double quotes."""
    if isinstance(value, int):
        return str(value)
    if re.fullmatch(r"[\w/~$][\w./*{}$:+-]*[\w/*]", value, re.ASCII) and yaml.load(value, Loader) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).strip()
