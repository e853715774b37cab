"""Turns a checkpoint into a folder that `from_pretrained` opens, holding one file's weights at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer_core.errors import UserError
from trainer_core.export.averaging import MeanReader, mean_of
from trainer_core.export.merging import MergedWeights, base_of, has_quantized_base
from trainer_core.model.adapters.adapter_base import lost_under_peft
from trainer_core.model.adapters.adapter_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_CONFIG,
    BASE_WEIGHTS,
    QUANTIZED,
    stored_name,
)
from trainer_core.model.weights.conversion import as_in_files, is_converted_on_load
from trainer_core.model.weights.slices import WEIGHT, Box, Shape
from trainer_core.model.weights.tensor_files import list_tensors, whole, write_tensors
from trainer_core.run.checkpoints.manifest import Manifest

SHARD_BYTES = 2 * 10**9


class Weights:
    """Reads a checkpoint's weights, merged into the base if `merge`, and averaged with the `earlier` checkpoints."""

    def __init__(
        self, manifest: Manifest, *, merge: bool, base_path: str | None, earlier: Sequence[Manifest] = ()
    ) -> None:
        self.merged = MergedWeights(manifest, base_path) if merge and is_adapter(manifest) else None
        self.shapes = self.merged.shapes if self.merged else manifest.weight_shapes()
        self._reader = MeanReader(manifest, earlier)
        # The product of two means is not the mean of the products.
        self._each = [*(MergedWeights(one, base_path) for one in earlier), self.merged] if self.merged else []

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        shape = self.shapes[name]
        if len(self._each) > 1:
            tensor = mean_of(one.read(name) for one in self._each)
        else:
            tensor = self.merged.read(name) if self.merged else self._reader.read(name, WEIGHT, Box.whole(shape))
        return tensor.reshape(shape).to(dtype if tensor.is_floating_point() else tensor.dtype).contiguous()

    def report(self, notice: Callable[[str], None]) -> None:
        if self.merged and self.merged.squares[0]:
            error = (self.merged.squares[0] / self.merged.squares[1]).sqrt()
            notice(
                f"the adapter is merged into the quantised base, which differs by {error:.1%} from the original; "
                "--base original merges it into that instead"
            )


def export_model(
    manifest: Manifest,
    output: Path,
    dtype: torch.dtype = torch.float32,
    shard_bytes: int = SHARD_BYTES,
    *,
    merge: bool = False,
    base_path: str | None = None,
    notice: Callable[[str], None] = lambda _: None,
    earlier: Sequence[Manifest] = (),
) -> None:
    """Writes the checkpoint to `output`. For a LoRA run it writes the adapter, or with `merge` the merged model."""
    weights = Weights(manifest, merge=merge, base_path=base_path, earlier=earlier)
    shapes, weight = _in_files(manifest, weights, dtype)
    shutil.copytree(manifest.assets, output, dirs_exist_ok=True)
    if is_adapter(manifest) and not weights.merged:
        write_tensors({name: weight(name) for name in shapes}, output / ADAPTER_WEIGHTS)
        (output / BASE_WEIGHTS).write_text(json.dumps({"digest": (manifest.base or {})["weights"]}) + "\n")
        if quantized := (manifest.base or {}).get("quantized"):
            (output / QUANTIZED).write_text(json.dumps(quantized, indent=2) + "\n")
        if (output / "config.json").is_file():
            (output / "config.json").rename(output / BASE_CONFIG)
        return
    (output / ADAPTER_CONFIG).unlink(missing_ok=True)
    if (config := output / "config.json").is_file():
        settings = json.loads(config.read_bytes()) | {"dtype": str(dtype).removeprefix("torch.")}
        config.write_text(json.dumps(settings, indent=2) + "\n")
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards = _shards(sizes, shard_bytes)
    for file, names in shards.items():
        write_tensors({name: weight(name) for name in names}, output / file)
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (output / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    weights.report(notice)


def _in_files(
    manifest: Manifest, weights: Weights, dtype: torch.dtype
) -> tuple[Mapping[str, Shape], Callable[[str], torch.Tensor]]:
    """Returns the tensors' shapes under the names that the exported files give them, and a reader of those."""
    weight, assets = partial(weights.read, dtype=dtype), manifest.assets
    if is_adapter(manifest) and not weights.merged:
        # peft stores a separate copy of each fully trained module, even if its weights are tied.
        sources = {name: name for name in weights.shapes} | (manifest.base or {})["tied"]
        own_names = {stored_name(name): own for name, own in sources.items()}
        return {name: weights.shapes[own] for name, own in own_names.items()}, lambda name: weight(own_names[name])
    if (model := _stock_model(assets)) is None:
        return weights.shapes, weight
    # What transformers itself loads in fp32, such as a router's bias, whose rounding would send tokens elsewhere.
    wide = set(model._keep_in_fp32_modules_strict or ())
    wide.update(model._keep_in_fp32_modules or () if dtype == torch.float16 else ())

    def stored(name: str) -> torch.Tensor:
        return weights.read(name, torch.float32 if any(f".{part}." in f".{name}." for part in wide) else dtype)

    return as_in_files(model, weights.shapes, stored) if is_converted_on_load(model) else (weights.shapes, stored)


def difference_from(manifest: Manifest, folder: Path) -> str | None:
    """Says how a folder differs from an export of this checkpoint in the folder's precision. Reads every weight."""
    as_adapter = (folder / ADAPTER_CONFIG).is_file()
    try:
        if name := next(_edited_assets(manifest.assets, folder, as_adapter), None):
            return f"{name} differs"
        stored = {name: one for file in folder.glob("*.safetensors") for name, one in list_tensors(file).items()}
        floating = (one.dtype for one in stored.values() if one.dtype.is_floating_point)
        dtype = min(floating, key=lambda one: one.itemsize, default=torch.float32)
        shapes, weight = _in_files(manifest, Weights(manifest, merge=not as_adapter, base_path=None), dtype)
        if dict(shapes) != {name: one.shape for name, one in stored.items()}:
            return "its tensors have different names or shapes"
        return next((f"{name} differs" for name in shapes if not torch.equal(whole(stored[name]), weight(name))), None)
    except (OSError, ValueError, KeyError, TypeError, UserError) as error:
        return f"they cannot be compared: {str(error).split('; ')[0]}"


def _edited_assets(assets: Path, folder: Path, as_adapter: bool) -> Iterator[str]:
    for file in sorted(path for path in assets.rglob("*") if path.is_file()):
        name = file.relative_to(assets).as_posix()
        if name == "config.json":
            name = BASE_CONFIG if as_adapter else name
            ours, theirs = (json.loads(path.read_bytes()) | {"dtype": None} for path in (file, folder / name))
            if ours != theirs:
                yield name
        elif (as_adapter or name != ADAPTER_CONFIG) and file.read_bytes() != (folder / name).read_bytes():
            yield name
    if (folder / "chat_template.jinja").is_file() and not (assets / "chat_template.jinja").is_file():
        yield "chat_template.jinja"


def is_adapter(manifest: Manifest) -> bool:
    return (manifest.assets / ADAPTER_CONFIG).is_file()


def why_merge(manifest: Manifest) -> str | None:
    """Returns the reason why this checkpoint's adapter needs a merged model beside it, or None."""
    if not is_adapter(manifest):
        return None
    reasons = lost_under_peft(manifest.assets, base_of(manifest, None), has_quantized_base(manifest))
    return f"the adapter alone would not behave as trained under peft, as {' and '.join(reasons)}" if reasons else None


def _shards(sizes: dict[str, int], most: int) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not groups or filled + size > most:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": names for number, names in enumerate(groups, 1)}


def _stock_model(folder: Path) -> Any:
    """Returns the model without weights if its class is one of transformers', and otherwise None."""
    import transformers

    settings = json.loads(file.read_bytes()) if (file := folder / "config.json").is_file() else {}
    if (kind := getattr(transformers, (settings.get("architectures") or [""])[0], None)) is None:
        return None
    with torch.device("meta"):
        return kind(transformers.AutoConfig.from_pretrained(folder))
