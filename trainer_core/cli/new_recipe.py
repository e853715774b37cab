"""`trainer new recipe`: writes a commented starter for a kind of training, or a copy of an example recipe."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from indexed_data.errors import DataError
from indexed_data.prefix import as_prefix, files_of, names_dataset
from indexed_data.streams import say
from trainer_core.cli.schema import schema_text
from trainer_core.errors import Problem, UserError, nearest, refuse
from trainer_core.files import write_whole
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.editing import with_key, without_key
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import filled_in
from trainer_core.recipe.yaml_files import Loader

STARTERS = ("pretrain", "sft", "lora", "qlora", "reward", "dpo", "kto", "grpo", "distill", "classify")
_TEMPLATES = Path(__file__).with_name("templates") / "recipes"
_SCHEMA_FILE = "recipe.schema.json"
_REWARDS = Path("rewards.py")
# This starter's sample answers are single digits, and its settings for those would ruin any other data.
_FOR_OWN_DATA: dict[str, dict[str, str | int]] = {
    "grpo": {"tasks.grpo.max_new_tokens": 256, "data.prompt_template": "chat"}
}


def new_recipe(name: str | None, model: str | None, data: str | None) -> None:
    name = (name or "").removesuffix(".yaml")
    if name not in _choices():
        raise UserError(_about_choices(name))
    if (target := Path(f"{name}.yaml")).exists() or target.is_symlink():
        raise UserError(f"{target} exists; move it, or go to another folder")
    texts = dict(_with_parents(name))
    for path, text in texts.items():
        if path.exists() and path.read_text("utf-8") != text:
            raise UserError(f"{target} extends {path}, and another file has that name here; go to another folder")
    original = Recipe.load(_choices()[name])
    if data is not None:
        texts[target] = _with_data(texts[target], name, original, data, sets_tokenizer=model is None)
    if model is not None:
        texts[target] = _with_model(texts[target], original, model)
    if data is not None or model is not None:
        refuse(_flag_problems(texts[target], name, model, data))
    notes = list(_notes(name, texts[target], original, model, data))
    if f"[{_REWARDS}:" in texts[target] and not (_REWARDS.exists() or _REWARDS.is_symlink()):
        texts[_REWARDS] = (_TEMPLATES / f"{_REWARDS}.in").read_text("utf-8")
    write_whole(Path(_SCHEMA_FILE), schema_text())
    for path, text in texts.items():
        write_whole(path, text)
    say(f"Wrote {', '.join(map(str, texts))}, and {_SCHEMA_FILE} for your editor.")
    for note in notes:
        say(note)
    commands = {
        f"trainer batch {shlex.quote(str(target))} --step 1": "see what the model will be trained on",
        f"trainer launch {shlex.quote(str(target))}": "train",
    }
    say("\nNext:")
    for command, purpose in commands.items():
        say(f"  {command:{max(map(len, commands))}}  # {purpose}")


def _choices() -> dict[str, Path]:
    """Returns the recipe files by name. A starter hides the example recipe of the same name."""
    starters = {name: _TEMPLATES / f"{name}.yaml" for name in STARTERS}
    shipped = sorted(Path(filled_in("${SHIPPED_RECIPES}")).glob("*.yaml"))
    return starters | {path.stem: path for path in shipped if path.stem not in starters}


def _about_choices(name: str) -> str:
    choices = _choices()
    if not name:
        problem = "name the recipe to write, as in `trainer new recipe lora`"
    elif guess := nearest(name, choices):
        problem = f"there is no recipe called {name}; did you mean {guess}?"
    else:
        problem = f"there is no recipe called {name}; choose one of these"
    lines = [f"  {one:{max(map(len, choices))}}  {_first_sentence(path)}" for one, path in choices.items()]
    starters, examples = lines[: len(STARTERS)], lines[len(STARTERS) :]
    return "\n".join([problem, "", "Starters:", *starters, "", "Complete examples:", *examples])


def _first_sentence(path: Path) -> str:
    first_line = path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
    return re.split(r"[.:](?: |$)", first_line)[0]


def _with_parents(name: str) -> Iterator[tuple[Path, str]]:
    text = re.sub(r"\brecipes/(?=\w+\.yaml)", "", _choices()[name].read_text("utf-8"))
    yield Path(f"{name}.yaml"), f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{text}"
    if parent := re.search(r"^extends: *(\w+)\.yaml", text, re.MULTILINE):
        yield from _with_parents(parent[1])


def _with_section(text: str, name: str) -> str:
    return text if f"\n{name}:\n" in text else f"{text}\n{name}:\n"


def _with_model(text: str, original: Recipe, model: str) -> str:
    if original.model.path is None:  # as on the command line, a path replaces a model that is built from scratch
        for key in ("config", "tokenizer", "init", "chat_template"):
            text = without_key(text, f"model.{key}")
    return with_key(_with_section(text, "model"), "model.path", model)


def _with_data(text: str, name: str, original: Recipe, data: str, sets_tokenizer: bool) -> str:
    text = with_key(_with_section(text, "data"), "data.train", data)
    if original.data.valid is not None:  # it belongs to the data that is replaced
        text = with_key(without_key(text, "data.valid"), "data.split", "90,10")
    for key, value in _FOR_OWN_DATA.get(name, {}).items():
        text = with_key(text, key, value)
    is_one_text = data.lower().endswith((".txt", ".md")) and Path(filled_in(data)).is_file()
    if is_one_text and "# text_unit: " in text:  # a single document cannot be split for validation
        text = with_key(text, "data.text_unit", "paragraph")
    if sets_tokenizer and original.model.path is None and (tokenizer := _indexed_with(data)):
        text = with_key(text, "model.tokenizer", tokenizer)
    return text


def _indexed_with(data: str) -> str | None:
    """The tokenizer of a dataset that `trainer index` wrote, which a new model has to use."""
    from indexed_data.description import read_description

    with suppress(DataError):  # the launch reports what is wrong with the dataset
        if names_dataset(path := filled_in(data)):
            described = read_description(files_of(as_prefix(path)).description)
            return described.tokenizer_name if described else None
    return None


def _flag_problems(text: str, name: str, model: str | None, data: str | None) -> Iterator[Problem]:
    """Yields the problems that a launch would find with --model and --data, without downloading anything."""
    flags = {"model.path": ("--model", model), "data.train": ("--data", data)}
    if empty := [flag for flag, value in flags.values() if value is not None and not value.strip()]:
        yield Problem("is empty; give it a value, or leave it out", empty[0])
        return
    values = yaml.load(text, Loader)
    if "extends" in values:
        values["extends"] = str(_choices()[name].with_name(values["extends"]))
    for problem in Registry().task(Recipe.load(values)).check():
        flag, value = flags.get(problem.key or "", ("", None))
        if value is not None:
            yield Problem(problem.message, flag)


def _notes(name: str, text: str, original: Recipe, model: str | None, data: str | None) -> Iterator[str]:
    if name in STARTERS and data is None:
        yield "It trains on sample data. To use your own, set data.train in the recipe."
    if f"[{_REWARDS}:" in text and _REWARDS.exists():
        yield f"{_REWARDS} was already here, and is unchanged. The recipe calls its function `correct`."
    elif f"[{_REWARDS}:" in text:
        yield f"The reward function in {_REWARDS} compares each answer with the `answer` column. Edit it for your task."
    if model is not None and "teacher" in original.tasks.get(original.task, {}):
        yield f"Also set tasks.{original.task}.teacher in the recipe, to a model with the same tokenizer as {model}."
