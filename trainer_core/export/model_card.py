"""The README of an uploaded model. For privacy, it shows only selected keys, and file names without their folders."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainer_core.model.prompt_format import stored_format
from trainer_core.recipe.changes import covers, flattened
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.secrets import text_without_secrets
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.records import read_records

_SETTINGS = (
    *("seed", "model.quantize", "model.lora.rank", "model.lora.alpha", "model.lora.dropout", "model.add_tokens"),
    *("data.seq_len", "data.prompt_template", "train.steps", "train.epochs", "train.tokens", "train.global_batch"),
    *("train.precision", "optimizer.name", "optimizer.lr", "optimizer.betas", "optimizer.weight_decay"),
    *("optimizer.clip_norm", "schedule"),
)
_HUB_DATASET = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(:.*)")
_MOST_FILES = 20


def hub_base(manifest: Manifest) -> str | None:
    """The base's name, if the run took it from the hub."""
    path = manifest.recipe["model"]["path"]
    return path if any(key.rpartition("@")[0] == path for key in manifest.environment.get("commits", {})) else None


def model_card(manifest: Manifest, name: str, library: str, precision: str) -> str:
    base = hub_base(manifest)
    front: dict[str, Any] = {"library_name": library, "base_model": base}
    weights = f"{precision}, a LoRA adapter" if library == "peft" else precision
    if manifest.from_folder:  # a folder does not say how its model was trained, so neither does its card
        about = {"Base model": base and _code(base), "Prompt format": _prompt_format(manifest), "Weights": weights}
        return "\n".join(_opening(front, name, "Exported with EnvTrainer.", about))
    recipe, done = Recipe.model_validate(manifest.recipe), manifest.progress
    paths = {
        key: [p for one in recipe.data.corpora(f"data.{key}").values() for p in one.path] for key in ("train", "valid")
    }
    datasets = sorted({found[1] for path in paths["train"] if (found := _hub_dataset(path))})
    front |= {"datasets": datasets, "tags": ["envtrainer", recipe.task]}
    start = "none (trained from scratch)" if recipe.model.path is None else _code(base or _last_name(recipe.model.path))
    about = {
        "Base model": f"{start} (a local folder)" if recipe.model.path and not base else start,
        "Task": _code(recipe.task),
        "Training data": _listed(paths["train"]),
        "Validation data": _listed(paths["valid"]),
        "Prompt format": _prompt_format(manifest),
        "Checkpoint": f"step {done.step:,} of {manifest.plan.steps:,}, after {done.tokens:,} tokens",
        "Weights": weights,
    }
    lines = _opening(front, name, "Trained with EnvTrainer.", about)
    if results := list(_results(manifest)):
        lines += ["## Results", "", *_table(("Split", "Step", "Measure", "Value"), results)]
    lines += ["## Settings", "", *_table(("Key", "Value"), list(_settings(manifest)))]
    return text_without_secrets("\n".join(lines))


def _opening(front: dict[str, Any], name: str, sentence: str, about: dict[str, str | None]) -> list[str]:
    """Returns the lines of the front matter, the title and the first table, without the entries that are empty."""
    metadata = yaml.safe_dump({key: value for key, value in front.items() if value})
    table = _table(("", ""), [(key, value) for key, value in about.items() if value])
    return ["---", metadata + "---", "", f"# {name}", "", sentence, "", *table]


def _prompt_format(manifest: Manifest) -> str | None:
    if (trained := stored_format(manifest.assets, manifest.recipe)) is None:
        return None
    if not trained.is_chat:
        return f"{_code(json.dumps(trained.prompt_template, ensure_ascii=False))}, as plain text with no chat template"
    # As among the settings, text is left out, since it may be private.
    plain = (
        f"{name}={value}" if isinstance(value, int | float) else name for name, value in trained.template_args.items()
    )
    return "the chat template" + "".join(f", with {_code(argument)}" for argument in plain)


def _hub_dataset(path: str) -> re.Match[str] | None:
    found = _HUB_DATASET.fullmatch(path)
    return found if found and not Path(found[1]).exists() else None


def _last_name(path: str) -> str:
    return Path(path.removeprefix("hf:")).name


def _listed(paths: list[str]) -> str:
    names = list(dict.fromkeys(path.removeprefix("hf:") if _hub_dataset(path) else _last_name(path) for path in paths))
    return ", ".join(map(_code, names[:_MOST_FILES])) + (", and more" if len(names) > _MOST_FILES else "")


def _results(manifest: Manifest) -> Iterator[tuple[str, ...]]:
    """Yields table rows from the last record of each split, up to this checkpoint's step."""
    records = (one for one in read_records(manifest.folder.parent.parent) if one["step"] <= manifest.progress.step)
    last = {record.get("split", "train"): record for record in records}
    for split in filter(last.__contains__, ("train", "valid", "test")):
        for name, value in last[split].items():
            if isinstance(value, float) and (name == "loss" or split != "train"):
                yield split, f"{last[split]['step']:,}", _code(name), f"{value:.4f}"


def _settings(manifest: Manifest) -> Iterator[tuple[str, str]]:
    of_task = f"tasks.{manifest.recipe['task']}"
    for key, value in flattened(manifest.recipe):
        is_plain_option = covers([of_task, "data.template_args"], key) and isinstance(value, int | float)
        if is_plain_option or (covers(_SETTINGS, key) and value not in (None, [])):
            yield _code(key), _code(json.dumps(value, ensure_ascii=False))


def _code(text: str) -> str:
    """Formats any text as inline code that is safe in a Markdown table cell."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    inside = re.sub(r"[\r\n]", " ", text).replace("\\|", "\\ |").replace("|", "\\|")
    return f"{fence} {inside} {fence}" if "`" in text else f"`{inside}`"


def _table(heads: tuple[str, ...], rows: list[Any]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)), ""]
