"""What a run depends on besides its recipe and data: code, libraries and hub commits."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from indexed_data.digests import digest_of, sampled_digest, whole_digest
from trainer_core.errors import UserError
from trainer_core.launch.job import Job
from trainer_core.model.adapters.adapter_files import ADAPTER_WEIGHTS
from trainer_core.model.companions import Pretrained
from trainer_core.model.location import commits_of
from trainer_core.model.weights.pretrained import weights_digest
from trainer_core.plugins.task import Task
from trainer_core.recipe.changes import flattened, stored_form
from trainer_core.recipe.values import expand_path
from trainer_core.startup.user_code import code_of_model, differing
from trainer_core.stores import is_url

Environment = dict[str, dict[str, str]]

_LIBRARIES = ("envtrainer", "torch", "transformers", "tokenizers", "numpy")


def describe(job: Job, model: object, earlier: Environment | None) -> Environment:
    """Describes this launch's environment. `earlier` is the one stored in the run's own checkpoint."""
    recipe, libraries = job.recipe, _libraries(job)
    code = job.code | code_of_model(model) if recipe.model.trust_remote_code else job.code
    started_from = job.started_from if earlier is None else earlier.get("started_from", {})
    commits = commits_of(recipe.model)
    return {"commits": commits, "libraries": libraries, "user_code": code, "started_from": started_from}


def _libraries(job: Job) -> dict[str, str]:
    recipe, libraries = job.recipe, {}
    optimizer_package = recipe.optimizer.name.replace(":", ".").partition(".")[0]
    adapters = ["peft"] if recipe.model.lora is not None else []
    for name in (*_LIBRARIES, recipe.env, optimizer_package, *adapters):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    return libraries


def identity_of(job: Job) -> dict[str, str]:
    """Returns digests of all that the nodes of a job must have in common, by the names that messages use."""
    found: dict[str, object] = dict(flattened(stored_form(job.recipe)))
    found["the keys that the recipe sets"] = sorted(found)
    found |= {f"the version of {name}": one for name, one in _libraries(job).items()}
    found |= {f"the commit of {name}": one for name, one in commits_of(job.recipe.model).items()}
    found |= {f"the weights in {key}": one for key, one in job.started_from.items()}
    found |= {**job.code, **job.data, "--allow-change": job.allow_change, "--stop-at": job.stop_at}
    found["the code of EnvTrainer"] = _own_code()
    return {name: digest_of(value)[:12] for name, value in found.items()}


def _own_code() -> str:
    """Two checkouts may have the same version number."""
    core = Path(__file__).parents[1]
    return digest_of(sorted(whole_digest(file) for file in core.rglob("*.py") if "recipes" not in file.parts[-2:]))


def local_models(task: Task) -> dict[str, str]:
    """Digests of the weights that the recipe names as folders, by key. Those on the hub are known by their commit."""
    model, digests = task.recipe.model, dict[str, str]()
    others = [(one.key, one.section) for one in task.companions().values() if isinstance(one, Pretrained)]
    for key, section in [("model.path", model), *others]:
        with suppress(UserError):  # a continued run may do without them
            if section.path and not is_url(section.path) and Path(expand_path(section.path)).is_dir():
                digests[key] = digests.get(key, "") + weights_digest(section)  # a key may name several
    if model.lora and model.lora.adapter and not is_url(model.lora.adapter):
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
