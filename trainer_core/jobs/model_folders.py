"""Presents a model or adapter folder as a checkpoint, so that export and evaluation read it as they read a run's."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from trainer_core.data.detection import holds_examples
from trainer_core.errors import Problem, UserError, refuse
from trainer_core.jobs.sources import ModelFolder
from trainer_core.model.adapters import adapter_files
from trainer_core.model.companions import Reference
from trainer_core.model.config import published_config
from trainer_core.model.location import check_model, commits_of
from trainer_core.model.weights.slices import WEIGHT
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.changes import covers
from trainer_core.recipe.schema import Recipe
from trainer_core.run.checkpoints.manifest import ASSETS, FromFolder, Manifest
from trainer_core.run.history import History, Period
from trainer_core.run.plan import Plan, Stride
from trainer_core.run.start import Start
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.defaults import with_defaults
from trainer_core.stores import store_path
from trainer_core.tasks import for_models

_NO_DATA = "no training data"
_DEFAULT_SEQ_LEN = 1024
_FROM_THE_RUN = ("task", "tasks", "seed", "plugins", "env", "device", "backends", "eval")
_CHOOSE_THE_ROWS = ("task", "tasks", "seed", "data", "eval.max_samples")

Notice = Callable[[str], None]


@contextmanager
def as_checkpoint(
    folder: ModelFolder, overrides: Sequence[str], notice: Notice, needs_data: bool = False
) -> Iterator[Manifest]:
    """Yields a manifest for the folder, without copying its weights. The manifest's recipe includes the `overrides`,
    and validation data if `needs_data` is set."""
    with tempfile.TemporaryDirectory(prefix="trainer-folder-") as scratch:
        place = Path(scratch, "checkpoints", "folder")
        with _explaining(folder):
            own = _own_recipe(folder, overrides)
            blueprint = _blueprint(own)
            _check_class(folder, own, blueprint)
            _save_assets(folder, own, blueprint, place / ASSETS)
        if unused := blueprint.unused_tensors:
            more = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
            notice(f"{type(blueprint.model).__name__} has no place for {unused[0]}{more}, which will be left out")
        recipe, period = _with_data(folder, own, overrides) if needs_data else (own, None)
        if needs_data and not folder.period and not any(one.startswith("task=") for one in overrides):
            notice(
                f"computing the loss of the task {recipe.task}; task=NAME chooses another. A loss that needs a "
                "reference model, as DPO's does, can only be computed from the run folder"
            )
        stored = recipe.model_dump(mode="json")
        # The run's held-out rows are found by splitting its data again, and `digest` shows whether that has worked.
        held_out = period.held_out if period else None
        yield Manifest(
            folder=store_path(place),
            progress=Progress(step=folder.step or 0),
            plan=Plan(strides=(Stride(0, 0, 1, recipe.data.seq_len),)),
            history=History((Period(after=0, cause="start", recipe=stored, phase=0, data="", held_out=held_out),)),
            recipe=stored,
            layout={},
            trained=[],
            tensors={name: {WEIGHT: {"shape": shape}} for name, shape in blueprint.saved_shapes.items()},
            files={},
            base=blueprint.base,
            environment={"commits": commits_of(own.model)},
            from_folder=FromFolder(folder.path, folder.step, partial(_blueprint, own)),
        )


def _blueprint(recipe: Recipe) -> Blueprint:
    registry = Registry()
    return Blueprint(registry.task(recipe), registry.hook, continued=False, with_companions=False)


def _own_recipe(folder: ModelFolder, overrides: Sequence[str]) -> Recipe:
    """The recipe of a run that would start from the folder's weights."""
    path = str(folder.path.resolve())
    model: dict[str, Any] = {"path": path}
    fixed = ["model.lora", "model.quantize", "model.quantize_experts"]
    keys = [override.partition("=")[0] for override in overrides]
    if folder.is_adapter:
        config = json.loads((folder.path / adapter_files.ADAPTER_CONFIG).read_bytes())
        if not (base := config.get("base_model_name_or_path")) and "model.path" not in keys:
            raise UserError(Problem("its adapter_config.json names no base model", "model.path"))
        model = {"path": base, "lora": {"adapter": path, "dropout": config.get("lora_dropout") or 0.0}}
    else:
        fixed.append("model.path")
    for key in keys:
        if key == "model" or covers(fixed, key):
            raise UserError(f"{key} would replace the folder's weights; remove that override")
    if folder.period:
        model["trust_remote_code"] = folder.period.recipe["model"].get("trust_remote_code", False)
    values = {"task": for_models.task_of_model(folder.path), "model": model}
    values |= {"data": {"train": _NO_DATA}, "train": {"steps": 1}}
    others = [one for one, key in zip(overrides, keys, strict=True) if not covers(["task", "data", "phases"], key)]
    recipe = Recipe.load(values, others)
    refuse(check_model(recipe.model))
    implied = {key.removeprefix("model."): value for key, value in adapter_files.defaults(recipe.model).items()}
    recipe = _changed(recipe, "model", **implied)
    recipe = Start().pinned(recipe)
    published = published_config(recipe.model)
    text = published.get("text_config") or published
    positions = text.get("max_position_embeddings") or text.get("n_positions") or _DEFAULT_SEQ_LEN
    if recipe.task == for_models.FOR_LABELS and (file := folder.path / "tokenizer_config.json").is_file():
        positions = min(positions, json.loads(file.read_bytes()).get("model_max_length") or positions)  # as RoBERTa's
    return _changed(recipe, "data", seq_len=min(positions, _DEFAULT_SEQ_LEN))


def _changed(recipe: Recipe, section: str, **values: Any) -> Recipe:
    return recipe.model_copy(update={section: getattr(recipe, section).model_copy(update=values)})


def _check_class(folder: ModelFolder, recipe: Recipe, blueprint: Blueprint) -> None:
    """Refuses a folder whose output layer would be dropped, or newly initialised, by the class that was built."""
    built = type(blueprint.model).__name__
    named = [] if folder.is_adapter else published_config(recipe.model).get("architectures") or []
    if named and built not in named and hasattr(transformers, named[0]):
        raise UserError(f"it holds a {named[0]}, and only language models, classifiers and reward models can be read")
    if blueprint.fresh_heads:
        raise UserError(f"it has no weights for {blueprint.fresh_heads[0]}, which {built} needs")


def _save_assets(folder: ModelFolder, recipe: Recipe, blueprint: Blueprint, assets: Path) -> None:
    assets.mkdir(parents=True)
    # The task for plain text needs no data to write a config and a tokenizer, whatever the model.
    Registry().task(recipe.model_copy(update={"task": for_models.FOR_TEXT})).save_assets(blueprint.model, assets)
    if blueprint.adapter is not None:
        blueprint.adapter.save_config(assets)
    for name in for_models.OWN_FILES:
        if (folder.path / name).is_file():
            shutil.copyfile(folder.path / name, assets / name)


def _with_data(folder: ModelFolder, own: Recipe, overrides: Sequence[str]) -> tuple[Recipe, Period | None]:
    """Returns the recipe with validation data, and the run's period if that data must be the rows that it held out."""
    keys = [override.partition("=")[0] for override in overrides]
    values: dict[str, Any] = {"task": own.task, "data": {"seq_len": own.data.seq_len}, "train": {"steps": 1}}
    period = folder.period if folder.period and folder.period.held_out else None
    if period and period.held_out:
        values |= {key: period.recipe[key] for key in _FROM_THE_RUN} | {"data": dict(period.held_out.data)}
        values["train"] |= {key: period.recipe["train"][key] for key in ("precision", "micro_batch", "exact")}
    if "data.valid" in keys and "data.train" not in keys:
        # A task opens its training data too. Rows that are given for both stay in both.
        given = overrides[keys.index("data.valid")].partition("=")[2]
        overrides = [f"data.train={given}", "data.split=100", *overrides]
    elif "data.train" not in keys and not period:
        raise UserError(
            f"{folder.path} comes with no validation data. Add data.valid=PATH to compute its loss on your own data, "
            "or --benchmark NAME to score it on a benchmark. For a loss that needs a reference model, as DPO's does, "
            "name the run folder instead"
        )
    recipe = Recipe.load(values | {"model": own.model.model_dump(exclude_unset=True)}, overrides)
    recipe = recipe.model_copy(update={"model": own.model})
    if not period and "task" not in keys and recipe.task == for_models.FOR_TEXT and holds_examples(recipe):
        recipe = recipe.model_copy(update={"task": for_models.FOR_EXAMPLES})
    registry = Registry(recipe.plugins)
    if any(isinstance(one, Reference) for one in registry.task(recipe).companions().values()):
        raise UserError(
            f"the loss of {recipe.task} compares a model with the one that its run started from, which needs the "
            f"run's checkpoint. For {folder.path} alone, use --benchmark NAME, or task=sft data.valid=PATH"
        )
    if "data.valid" in keys and "data.train" not in keys:
        try:
            registry.check(recipe)
        except UserError as error:
            raise UserError(*(one for one in error.problems if not covers(["data.train"], one.key or ""))) from None
    names_other_rows = any(covers(_CHOOSE_THE_ROWS, key) for key in keys)
    return with_defaults(recipe, registry, Start()), None if names_other_rows else period


@contextmanager
def _explaining(folder: ModelFolder) -> Iterator[None]:
    """Rewords errors to name the folder instead of recipe keys, since the user wrote no recipe."""
    try:
        yield
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"cannot read the model in {folder.path}: {error!s:.300}; copy the folder again") from None
    except UserError as error:
        raise UserError(*(_about_folder(problem, folder) for problem in error.problems)) from None


def _about_folder(problem: Problem, folder: ModelFolder) -> Problem:
    if problem.place == "command line":
        return problem
    if problem.key == "model.path" and folder.is_adapter:
        fix = "Name its base with `trainer export --merge --base PATH`, or with model.path=PATH in `trainer eval`"
        return Problem(f"cannot open the base model of {folder.path}: {problem.message.split('; ')[0]}. {fix}")
    if problem.key == "model.trust_remote_code":
        fix = "read it, and add --trust-remote-code (trainer export) or model.trust_remote_code=true (trainer eval)"
        problem = replace(problem, message=problem.message.replace("read it, and set this to true", fix))
    return Problem(f"cannot open {folder.path}: {problem.message}")
