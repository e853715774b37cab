"""What a run rests on besides its recipe and data: code, libraries and hub commits."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from trainer_core.models.location import commits_of
from trainer_core.processes.job import Job
from trainer_core.startup.user_code import code_of_model

Environment = dict[str, dict[str, str]]

_LIBRARIES = ("envtrainer", "torch", "transformers", "tokenizers", "numpy")


def describe(job: Job, model: object) -> Environment:
    recipe, libraries = job.recipe, {}
    optimizer_package = recipe.optimizer.name.replace(":", ".").partition(".")[0]
    for name in (*_LIBRARIES, recipe.env, optimizer_package, *["peft"] * (recipe.model.lora is not None)):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    code = job.code | code_of_model(model) if recipe.model.trust_remote_code else job.code
    return {"commits": commits_of(recipe.model), "libraries": libraries, "user_code": code}


def changes(before: Mapping[str, Mapping[str, str]], now: Environment, exact: bool) -> Iterator[str]:
    def differing(kind: str) -> list[str]:
        return [name for name, value in now[kind].items() if before.get(kind, {}).get(name, value) != value]

    if edited := differing("user_code"):
        yield f"the code of {' and '.join(edited)} has changed since the checkpoint, so the run may differ from here on"
    if names := differing("libraries"):
        listed = ", ".join(f"{name} {before['libraries'][name]} is now {now['libraries'][name]}" for name in names)
        yield f"since the checkpoint, {listed}"
    if exact and (names := differing("machine")):
        listed = " and ".join(
            f"the {name} was {before['machine'][name]} and is {now['machine'][name]}" for name in names
        )
        yield f"{listed}, so from here on the bits will differ from those of a run that stayed there"
