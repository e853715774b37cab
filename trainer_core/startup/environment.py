"""What a run depends on besides its recipe and data: code, libraries and hub commits."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from indexed_data.digests import sampled_digest
from trainer_core.errors import UserError
from trainer_core.launch.job import Job
from trainer_core.model.adapters.adapter_files import ADAPTER_WEIGHTS
from trainer_core.model.companions import Pretrained
from trainer_core.model.location import commits_of
from trainer_core.model.weights.pretrained import weights_digest
from trainer_core.plugins.task import Task
from trainer_core.recipe.values import expand_path
from trainer_core.startup.user_code import code_of_model, differing
from trainer_core.stores.addresses import is_address

Environment = dict[str, dict[str, str]]

_LIBRARIES = ("envtrainer", "torch", "transformers", "tokenizers", "numpy")


def describe(job: Job, model: object, earlier: Environment | None) -> Environment:
    """Describes this launch's environment. `earlier` is the one stored in the run's own checkpoint."""
    recipe, libraries = job.recipe, {}
    optimizer_package = recipe.optimizer.name.replace(":", ".").partition(".")[0]
    adapters = ["peft"] if recipe.model.lora is not None else []
    for name in (*_LIBRARIES, recipe.env, optimizer_package, *adapters):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    code = job.code | code_of_model(model) if recipe.model.trust_remote_code else job.code
    started_from = job.started_from if earlier is None else earlier.get("started_from", {})
    commits = commits_of(recipe.model)
    return {"commits": commits, "libraries": libraries, "user_code": code, "started_from": started_from}


def local_models(task: Task) -> dict[str, str]:
    """Digests of the weights that the recipe names as folders, by key. Those on the hub are known by their commit."""
    model, digests = task.recipe.model, dict[str, str]()
    others = [(one.key, one.section) for one in task.companions().values() if isinstance(one, Pretrained)]
    for key, section in [("model.path", model), *others]:
        with suppress(UserError):  # a continued run may do without them
            if section.path and not is_address(section.path) and Path(expand_path(section.path)).is_dir():
                digests[key] = digests.get(key, "") + weights_digest(section)  # a key may name several
    if model.lora and model.lora.adapter and not is_address(model.lora.adapter):
        with suppress(OSError), Path(expand_path(model.lora.adapter), ADAPTER_WEIGHTS).open("rb") as file:
            digests["model.lora.adapter"] = sampled_digest(file)
    return digests


def replaced_models(before: Mapping[str, Mapping[str, str]], now: Mapping[str, str]) -> list[str]:
    return differing(before.get("started_from", {}), now)


def changes(before: Mapping[str, Mapping[str, str]], now: Environment, exact: bool) -> Iterator[str]:
    if edited := differing(before.get("user_code", {}), now["user_code"]):
        yield f"the code of {' and '.join(edited)} has changed since the checkpoint, so the run may differ from here on"
    if names := differing(before.get("libraries", {}), now["libraries"]):
        listed = ", ".join(f"{name} {before['libraries'][name]} is now {now['libraries'][name]}" for name in names)
        yield f"since the checkpoint, {listed}"
    if exact and (names := differing(before.get("machine", {}), now["machine"])):
        listed = " and ".join(
            f"the {name} was {before['machine'][name]} and is {now['machine'][name]}" for name in names
        )
        yield f"{listed}, so from here on the bits will differ from those of a run that stayed on one machine"
