"""Models whose classes come from their own repository. That code runs only if the recipe allows it."""

import inspect
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer_core.errors import Problem, UserError
from trainer_core.model.location import model_folder
from trainer_core.recipe.model import Model

_KEY = "model.trust_remote_code"
_FILES = ("*.json", "*.py")


def own_config_class(section: Model, published: Mapping[str, Any], has_built_in: bool) -> Any:
    """Returns the repository's config class, whose `own_model_class` builds the model, or None to use transformers'."""
    offered = published.get("auto_map") or {}
    if section.path is None or not {"AutoConfig", "AutoModelForCausalLM"} <= offered.keys():
        return None
    if not section.trust_remote_code:
        if has_built_in:
            return None
        message = f"{section.path} needs its own code, {offered['AutoModelForCausalLM']}; read it, and set this to true"
        raise UserError(Problem(message, _KEY))
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    folder = model_folder(section, section.path, _FILES)
    try:
        config_class = get_class_from_dynamic_module(offered["AutoConfig"], folder)
        config_class.own_model_class = get_class_from_dynamic_module(offered["AutoModelForCausalLM"], folder)
    except Exception as error:
        fix = "install what it imports, or the transformers that it was written for"
        raise UserError(Problem(f"the code in {folder} cannot be loaded ({error!r}); {fix}", _KEY)) from None
    return config_class


def copy_code(section: Model, config: Any, folder: Path) -> None:
    """Copies the repository's Python files into `folder`, so that the trained model loads as the original did."""
    if section.path is not None and hasattr(config, "own_model_class"):
        for file in model_folder(section, section.path, _FILES).glob("*.py"):
            shutil.copyfile(file, folder / file.name)


def save_registered_class(model: Any, config: Any, folder: Path) -> None:
    """Saves the source of a class that a plugin registered with `AutoModelForCausalLM`, for `trust_remote_code`."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = {"AutoConfig": type(config), "AutoModelForCausalLM": type(model)}
    is_registered = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is type(model)
    if (
        not is_registered
        or hasattr(config, "own_model_class")
        or any(one.__module__.startswith(("transformers.", "__main__")) for one in classes.values())
    ):
        return
    files = {auto: Path(inspect.getfile(kind)) for auto, kind in classes.items()}
    imported = {Path(more) for file in files.values() for more in get_relative_import_files(file)}
    for file in {*files.values(), *imported}:
        shutil.copyfile(file, folder / file.name)
    config.auto_map = {auto: f"{files[auto].stem}.{kind.__name__}" for auto, kind in classes.items()}
