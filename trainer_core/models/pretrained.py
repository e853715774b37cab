"""Published weights: read in place where the files match the model, else through `from_pretrained`."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.models.location import model_folder
from trainer_core.state.slices import Box, Flat, Region, cut
from trainer_core.state.tensor_files import StoredTensor, list_tensors, read_region


def is_converted_on_load(model: Any) -> bool:
    """Whether transformers renames or joins this model's tensors between its files and memory."""
    return bool(get_model_conversion_mapping(model, add_legacy=False))


class PretrainedWeights:
    def __init__(self, model: Any, path: str) -> None:
        self._folder, stored = _find_files(path)
        self._class, self._config = type(model), copy.deepcopy(model.config)
        self._loaded: dict[str, torch.Tensor] | None = None
        self._stored: dict[str, StoredTensor] = {}
        aliases = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            aliases[tensor].append(name)
        self._needed = {name for name, _ in model.named_parameters()}
        problems: list[Problem] = []
        prefix = f"{model.base_model_prefix}."
        for tensor, names in aliases.items():
            keys = (key for name in names for key in (name, name.removeprefix(prefix), prefix + name))
            found = [stored[key] for key in dict.fromkeys(keys) if key in stored]
            problems += _mismatches(names, tuple(tensor.shape), found)
            if found:
                self._stored[names[0]] = found[0]
        missing = sorted(self._needed - self._stored.keys())
        self._in_place = not (missing or problems)
        if not self._in_place and stored and not is_converted_on_load(model):
            refuse(problems[:3] or [self._lacks(missing)])

    def has(self, name: str) -> bool:
        return name in self._stored or not self._in_place

    def read(self, name: str, region: Region) -> torch.Tensor:
        if self._in_place:
            stored = self._stored[name]
            return read_region([(Box.whole(stored.shape), stored)], stored.shape, region)
        if self._loaded is None:
            model, report = self._class.from_pretrained(
                self._folder, config=self._config, dtype=torch.float32, output_loading_info=True
            )
            if missing := sorted(self._needed & set(report["missing_keys"])):
                raise UserError(self._lacks(missing))
            self._loaded = model.state_dict()
        return cut(self._loaded[name], region)

    def release(self) -> None:
        self._loaded = None

    def _lacks(self, missing: list[str]) -> Problem:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        message = f"the weights in {self._folder} lack {missing[0]}{more}; check that model.config fits them"
        return Problem(message, "model.path")


def _mismatches(names: list[str], shape: tuple[int, ...], found: list[StoredTensor]) -> Iterator[Problem]:
    if not found:
        return
    if found[0].shape != shape:
        message = f"{names[0]} is {list(found[0].shape)} in {found[0].path} but {list(shape)} in this model"
        yield Problem(f"{message}; remove the change that resizes it", "model.config")
    elif len(found) > 1:
        sample = Flat(0, min(4096, Box.whole(shape).numel))
        first, second = (read_region([(Box.whole(shape), part)], shape, sample).float() for part in found[:2])
        if not torch.equal(first, second):
            message = f"{' and '.join(names)} are tied by the config but differ in the files; set this to false"
            yield Problem(message, "model.config.tie_word_embeddings")


def _find_files(path: str) -> tuple[Path, dict[str, StoredTensor]]:
    """The model's folder and its safetensors; none if it has only pickled weights."""
    folder = model_folder(path)
    index = folder / "model.safetensors.index.json"
    try:
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.is_file() else []
    except (ValueError, KeyError):
        raise UserError(Problem(f"{index} is damaged; copy the model again", "model.path")) from None
    if not files or (folder / "model.safetensors").is_file():
        files = ["model.safetensors"]
    folder = model_folder(path, files)
    if files == ["model.safetensors"] and not (folder / files[0]).is_file():
        folder = model_folder(path, ["pytorch_model*.bin"])
        if any(folder.glob("pytorch_model*.bin")):
            return folder, {}
    stored: dict[str, StoredTensor] = {}
    for file in files:
        try:
            stored |= list_tensors(folder / file)
        except (OSError, ValueError, KeyError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"cannot read the weights {folder / file}: {cause}; copy the model again"
            raise UserError(Problem(message, "model.path")) from None
    return folder, stored
