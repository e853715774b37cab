"""Every name in the released docs still imports, and takes the arguments that it took, in their order."""

import inspect
from pathlib import Path
from pkgutil import resolve_name


def test_released_names_and_their_parameters():
    lines = Path(__file__).with_name("names.txt").read_text().splitlines()[1:]
    assert lines
    for name, *released in map(str.split, lines):
        found = resolve_name(name)
        found = found.__init__ if inspect.isclass(found) else found
        now = (
            {key: one for key, one in inspect.signature(found).parameters.items() if key != "self"} if released else {}
        )
        placed = [key for key, one in now.items() if one.kind is one.POSITIONAL_OR_KEYWORD and key in released]
        assert set(released) <= now.keys(), name
        assert placed == released[: len(placed)] == list(now)[: len(placed)], name
        assert all(one.default is not one.empty for key, one in now.items() if key not in released), name
