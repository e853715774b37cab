"""Whether `model.path` has the weights that the adapter to start from was trained on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from trainer_core.errors import Problem, UserError
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG, StoredAdapter, digest_of_base
from trainer_core.model.location import is_at_hand, revision_of
from trainer_core.model.weights.pretrained import weights_digest
from trainer_core.recipe.model import Model
from trainer_core.run.run_folder import RunFolder


def other_base(section: Model) -> Iterator[Problem]:
    """Reports a wrong base model. On other weights of the same shapes, an adapter would load and give nonsense."""
    if section.lora is None or section.lora.adapter is None:
        return
    start = StoredAdapter(section)
    name, revision = start.config.get("base_model_name_or_path"), start.config.get("revision")
    trained_on = f"{name} at {revision}" if revision else name
    if (expected := _known_digest(start, name, revision)) is not None:
        if expected != weights_digest(section):
            message = f"these are not the weights that the adapter in {start.folder} was trained on ({trained_on})"
            yield Problem(f"{message}; set it to those weights, or remove model.lora.adapter", "model.path")
    elif (
        name == section.path
        and section.revision
        and revision not in (None, section.revision, revision_of(section, name))
    ):
        yield Problem(f"the adapter in {start.folder} was trained on {trained_on}; remove this", "model.revision")
    elif name and _last_part(name) != _last_part(str(section.path)):
        message = (
            f"the adapter in {start.folder} was trained on {trained_on}, which is not on this machine to compare with"
        )
        fix = (
            "set model.path to that model, or if model.path is a copy of it, write that path as "
            f"base_model_name_or_path in the adapter's {ADAPTER_CONFIG}"
        )
        yield Problem(f"{message}; {fix}", "model.path")


def _known_digest(start: StoredAdapter, name: str | None, revision: str | None) -> str | None:
    """Returns the base model's digest from the adapter, its run or a local copy. It never downloads the base."""
    if (own := digest_of_base(start.folder)) is not None:
        return own
    manifest = RunFolder(start.folder.parent).newest_manifest() if start.folder.name == "model" else None
    if manifest is not None and "weights" in (manifest.base or {}):
        return str((manifest.base or {})["weights"])
    if name and is_at_hand(name, revision):
        with suppress(UserError):
            return weights_digest(Model(path=name, revision=revision))
    return None


def _last_part(name: str) -> str:
    """Returns the model's name without its owner or folder, which mirrors and local copies usually keep."""
    cached = re.search(r"models--[^/]+--([^/]+)/snapshots/", name)
    return (cached[1] if cached else PurePosixPath(name).name).lower()
