"""`EnvArgs`: a script's defaults, then its command line, then its YAML config."""

import argparse
import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer_core.errors import locating, nearest
from trainer_core.flagai.ranks import plain_errors
from trainer_core.recipe.convert.flagai_flags import Flags, as_list
from trainer_core.recipe.convert.flagai_training import is_changed
from trainer_core.recipe.convert.reading import read_config
from trainer_core.recipe.explain import validated
from trainer_core.recipe.flags import Parser

declared: set[str] = set()
"""Flags that the script has added for itself."""


class Arguments(argparse.Namespace):
    def __repr__(self) -> str:
        # Scripts print it.
        shown = {name: "(hidden)" if name == "wandb_key" and v else v for name, v in vars(self).items()}
        return repr(argparse.Namespace(**shown))


class EnvArgs:
    def __init__(self, **defaults: Any) -> None:
        self.parser = Parser(conflict_handler="resolve")
        own = {name: copy.copy(field.default) for name, field in Flags.model_fields.items()}
        for name, default in (own | defaults).items():
            # FlagAI's own flags get their types together, later.
            self._add(name, default, str if name in own else type(default), None)

    def add_arg(
        self,
        arg_name: str,
        default: Any = None,
        type: Callable[[str], Any] = str,
        help: str | None = None,
        store_true: bool = False,
    ) -> None:
        declared.add(arg_name)
        self._add(arg_name, bool(default) if store_true else default, bool if store_true else type, help)

    @plain_errors()
    def parse_args(self, args: Sequence[str] | None = None) -> Arguments:
        given = vars(self.parser.parse_args(args))
        places: dict[str, str] = {}
        if given["yaml_config"] not in (None, "None"):
            config, places = read_config(Path(given["yaml_config"]))
            # Scripts apply the file themselves too. Doing so twice changes nothing, except for lists.
            given |= {name: value for name, value in config.items() if not isinstance(value, list)}
            given = {name: [] for name in config} | given
        with locating({name: place for name, place in places.items() if name}):
            typed = validated(Flags, given).model_dump()
        return Arguments(**typed | {"pytorch_device": given["pytorch_device"]})

    def _add(self, name: str, default: Any, kind: Any, about: str | None) -> None:
        is_switch = kind is bool or isinstance(default, bool)
        reader = boolean if is_switch else as_list if kind is list else str if kind is type(None) else kind
        bare: dict[str, Any] = {"nargs": "?", "const": True} if is_switch else {}
        if name == "not_call_launch":  # each rank gets it after the script's own arguments, and there it must win
            bare["action"] = "store"
        self.parser.add_argument(f"--{name}", default=default, type=reader, help=about, **bare)


def boolean(text: str) -> bool:
    return TypeAdapter(bool).validate_python(text)


def checked_flags(env_args: argparse.Namespace) -> Flags:
    """Validate the flags, including any changes that the script made after parsing them."""
    given = dict(vars(env_args))
    if path := given.get("yaml_config"):
        for name, items in read_config(Path(path))[0].items():
            if isinstance(items, list) and isinstance(own := given.get(name), list):
                own += [item for item in items if item not in own]
    return validated(Flags, given)


def unused_flags(flags: Flags, ranks: int) -> dict[str, str]:
    """Return the flags that were set but have no effect, each with the reason."""
    notes = {}
    for name in sorted((flags.model_extra or {}).keys() - declared):
        guess = nearest(name, Flags.model_fields, cutoff=0.85)
        notes[name] = "it is not a FlagAI flag; " + (f"did you mean {guess}?" if guess else "the script may read it")
    for name in Flags.model_fields:
        if name.startswith(("enable_", "IGNORE_", "bmt_pre_load")) and is_changed(flags, name):
            notes[name] = "it has an effect only if the script reads it"
    if flags.env_type == "pytorch" and flags.num_gpus * flags.num_nodes > ranks:
        notes["num_gpus"] = "env_type pytorch runs one process; use pytorchDDP for several"
    if flags.env_type == "pytorch" and flags.pytorch_device not in ("cpu", "cuda", "cuda:0"):
        notes["pytorch_device"] = "set CUDA_VISIBLE_DEVICES to choose a GPU"
    if flags.save_dir is None:
        notes["an empty save_dir"] = f"a run is always saved, this one in runs/{flags.experiment_name}"
    return notes


def command_line_of(flags: Flags) -> list[str]:
    """Return the flags as arguments, to launch a training script other than the one that set them."""
    values = flags.model_dump(exclude={"yaml_config", "wandb_key", "local_rank", *(flags.model_extra or ())})
    own = {name: value for name, value in (flags.model_extra or {}).items() if name in declared and value is not None}
    return [f"--{name}={value}" for name, value in (values | own).items()]
