"""Published weights: read in place from safetensors, else through `from_pretrained`."""

import copy
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from indexed_data.digests import sampled_digest
from trainer_core.errors import Problem, UserError, refuse
from trainer_core.model.config import published_config
from trainer_core.model.location import is_mistral_folder, model_folder
from trainer_core.model.quiet import quiet_transformers
from trainer_core.model.weights import mistral_weights, quantized_files
from trainer_core.model.weights.conversion import as_in_memory, is_converted_on_load
from trainer_core.model.weights.slices import Flat, Region, Shape, cut
from trainer_core.model.weights.tensor_files import Readable, StoredTensor, list_tensors, region_of, whole
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import filled_in
from trainer_core.stores import is_url

_SAMPLE = 256
_OLD_BUFFERS = (r"\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


class PretrainedWeights:
    def __init__(
        self,
        model: Any,
        section: Model,
        optional: Collection[str] = (),
        may_grow: bool = False,
        added_tokens: Sequence[int] = (),
    ) -> None:
        """The files may lack the `optional` tensors and, with `may_grow`, the last tokens' rows."""
        self._folder, self._files = _find_files(section)
        quantization = published_config(section).get("quantization_config") or {}
        stored = quantized_files.expanded(self._files, quantization)
        self._added, self._has_heads = list(added_tokens), bool(optional)
        tables = (model.get_input_embeddings(), model.get_output_embeddings()) if added_tokens else ()
        weights = {table.weight for table in tables if table is not None}
        self._tables = {name for name, weight in model.named_parameters() if weight in weights}
        self._class, self._config = type(model), copy.deepcopy(model.config)
        self._vocabulary = model.config.get_text_config().vocab_size if may_grow else None
        if is_mistral_folder(self._folder):
            stored = mistral_weights.reordered(stored, model.config.head_dim)
        elif is_converted_on_load(model):
            stored = as_in_memory(model, stored)
        self._loaded: dict[str, torch.Tensor] | None = None
        self._stored: dict[str, Readable] = {}
        self._shapes: dict[str, Shape] = {}
        aliases = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            aliases[tensor].append(name)
            self._shapes[name] = tuple(tensor.shape)
        self._needed = {name for name, _ in model.named_parameters()} - set(optional)
        problems: list[Problem] = []
        prefix = f"{model.base_model_prefix}."
        ignored = [*_OLD_BUFFERS, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        self.unused = {key for key in stored if not any(re.search(pattern, key) for pattern in ignored)}
        """The names of the tensors in the files that the model does not have."""
        for names in aliases.values():
            keys = [key for name in names for key in (name, name.removeprefix(prefix), prefix + name)]
            self.unused.difference_update(keys)
            found = [stored[key] for key in dict.fromkeys(keys) if key in stored]
            if found and names[0] in optional and found[0].shape != self._shapes[names[0]]:
                continue  # a head for another number of labels
            if found:
                shape = self._shapes[names[0]]
                problems += _mismatches(names, found[0].shape if self._grows(found[0].shape, shape) else shape, found)
                self._stored[names[0]] = found[0]
        missing = sorted(self._needed - self._stored.keys())
        self._in_place = not (missing or problems)
        if not self._in_place and (stored or quantization):
            refuse(problems[:3] or [self._lacks(missing)])
        self.in_nf4 = [name for name, tensor in self._stored.items() if isinstance(tensor, quantized_files.FromNF4)]

    def has(self, name: str) -> bool:
        return name in self._stored or not self._in_place

    def lacks(self, name: str) -> bool:
        """Whether the files lack the optional tensor `name`."""
        return name not in (self._stored if self._in_place else self._converted())

    def read(self, name: str, region: Region) -> torch.Tensor:
        shape = self._shapes[name]
        if self._in_place and self._stored[name].shape == shape and name not in self._tables:
            return region_of(self._stored[name], region)
        values = whole(self._stored[name]) if self._in_place else self._converted()[name]
        # A new token starts as the mean of the others, which hardly moves any prediction.
        if name in self._tables:
            values = _with_added_tokens(values, shape[0], self._added)
        elif self._grows(tuple(values.shape), shape):
            mean = values.mean(0, keepdim=True, dtype=torch.float64).float()
            values = torch.cat([values.float(), mean.expand(shape[0] - len(values), *shape[1:])])
        return cut(values, region)

    def digest(self) -> str:
        return _digest(self._folder, self._files)

    def _grows(self, stored: Shape, shape: Shape) -> bool:
        return shape[:1] == (self._vocabulary,) and stored[1:] == shape[1:] and stored[:1] < shape[:1]

    def _converted(self) -> dict[str, torch.Tensor]:
        if self._loaded is None:
            config = copy.deepcopy(self._config)
            if self._vocabulary is not None:
                config.get_text_config().vocab_size = config.from_pretrained(self._folder).get_text_config().vocab_size
            with quiet_transformers():  # missing weights are reported below
                model, report = self._class.from_pretrained(
                    self._folder,
                    config=config,
                    dtype=torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=self._has_heads,
                )
            absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
            if missing := sorted(self._needed & absent):
                raise UserError(self._lacks(missing))
            absent &= {name for name, _ in model.named_parameters()}
            self._loaded = {name: tensor for name, tensor in model.state_dict().items() if name not in absent}
        return self._loaded

    def release(self) -> None:
        self._loaded = None

    def _lacks(self, missing: list[str]) -> Problem:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        message = f"the weights in {self._folder} lack {missing[0]}{more}; check that model.config fits them"
        return Problem(message, "model.path")


def weights_digest(section: Model) -> str:
    return _digest(*_find_files(section))


def _digest(folder: Path, files: dict[str, StoredTensor]) -> str:
    """Hashes samples of each tensor, so the result does not depend on where or how safetensors files are sharded."""
    digest = hashlib.sha256()
    for name, stored in sorted(files.items()):
        size = math.prod(stored.shape)
        digest.update(f"{name}{stored.shape}".encode())
        for start in range(0, size, max(_SAMPLE, size // 3)):
            digest.update(stored.read(start, min(_SAMPLE, size - start)).float().numpy().tobytes())
    for path in [] if files else sorted(folder.glob("pytorch_model*.bin")):
        with path.open("rb") as file:
            digest.update(sampled_digest(file).encode())
    return digest.hexdigest()[:32]


def _with_added_tokens(table: torch.Tensor, size: int, added: list[int]) -> torch.Tensor:
    """Grows an embedding table to `size`. New rows, and added tokens that land on zero padding, get the mean row."""
    grown = torch.cat([table.float(), torch.zeros(size - len(table), table.shape[1])])
    norms = grown.norm(dim=1)
    blank = norms <= 1e-3 * norms.mean()
    mean = grown.sum(0, dtype=torch.float64) / (~blank).sum()
    grown[[token for token in added if blank[token]] + list(range(len(table), size))] = mean.float()
    return grown


def _mismatches(names: list[str], shape: tuple[int, ...], found: list[Readable]) -> Iterator[Problem]:
    if found[0].shape != shape:
        message = f"{names[0]} is {list(found[0].shape)} in {found[0].path} but {list(shape)} in this model"
        fix = "remove the change that resizes it. To grow the vocabulary, name the new tokens in model.add_tokens"
        yield Problem(f"{message}; {fix}", "model.config")
    elif len(found) > 1:
        sample = Flat(0, min(4096, math.prod(shape)))
        first, second = (region_of(part, sample).float() for part in found[:2])
        if not torch.equal(first, second):
            message = f"{' and '.join(names)} are tied by the config but differ in the files; set this to false"
            yield Problem(message, "model.config.tie_word_embeddings")


def _find_files(section: Model) -> tuple[Path, dict[str, StoredTensor]]:
    """Returns the model's folder and its tensors in safetensors files, which are none if it has only pickled
    weights."""
    path = str(section.path)
    folder = model_folder(section, path)
    index = folder / "model.safetensors.index.json"
    try:
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.is_file() else []
    except (ValueError, KeyError):
        raise UserError(Problem(f"{index} is damaged; copy the model again", "model.path")) from None
    if not files or (folder / "model.safetensors").is_file():
        files = ["model.safetensors"]
    if is_mistral_folder(folder):
        files = [mistral_weights.FILE]
    folder = model_folder(section, path, files)
    if files == ["model.safetensors"] and not (folder / files[0]).is_file():
        folder = model_folder(section, path, ["pytorch_model*.bin"])
        if any(folder.glob("pytorch_model*.bin")):
            if is_url(filled_in(path)):
                message = f"{path} holds pickled weights, and nothing from a bucket is unpickled"
                raise UserError(
                    Problem(f"{message}; save the model as safetensors, or copy it to a disk", "model.path")
                )
            return folder, {}
    stored: dict[str, StoredTensor] = {}
    for file in files:
        try:
            stored |= list_tensors(folder / file)
        except (OSError, ValueError, KeyError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"cannot read the weights {folder / file}: {cause}; copy the model again"
            raise UserError(Problem(message, "model.path")) from None
    return folder, mistral_weights.renamed(stored) if is_mistral_folder(folder) else stored
