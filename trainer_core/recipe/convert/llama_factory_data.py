"""LLaMA-Factory's `dataset` names, through its dataset_info.json."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from trainer_core.errors import nearest
from trainer_core.recipe.convert.images import llama_factory_images
from trainer_core.recipe.convert.keys import Keys, Name, Section
from trainer_core.recipe.convert.sources import (
    PROMPTS,
    DatasetEntry,
    check_name,
    hub_path,
    named_template,
    write_sources,
)
from trainer_core.recipe.convert.trainer_arguments import held_out
from trainer_core.recipe.values import Count, NonNegative, Text


def _by_commas(value: Any) -> Any:
    return [part.strip() for part in str(value).split(",")] if isinstance(value, str | float) else value


Names = Annotated[list[Text], BeforeValidator(_by_commas)]
_INFO = "dataset_info.json"
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
_TAGS |= {"observation_tag": "tool", "function_tag": "call", "system_tag": "system"}


def data_keys(keys: Keys, task: str, model: str) -> None:
    folder = keys.take("dataset_dir", Name, "data")
    file = keys.find(str(Path(folder, _INFO)))
    known = keys.read_json("dataset_dir", file) if file else None
    has_images = False
    splits, inputs = {}, set[tuple[str | None, str | None]]()
    for ours, key in (("data.train", "dataset"), ("data.valid", "eval_dataset")):
        sources = []
        for name in keys.take(key, Names, []):
            if file is None or known is None:
                source = DatasetEntry(wanted=f"the files of {name}, as {Path(folder, _INFO)} is not here")
                source.is_chat, source.prompt_template = (False, None) if task == "pretrain" else (True, "chat")
            elif not isinstance(known.get(name), dict):
                guess = nearest(name, known)
                keys.fault(key, f"{file} has no {name}; " + (f"did you mean {guess}?" if guess else "add it there"))
                continue
            else:
                entry = keys.inner(f"{key}.{name}", known[name])
                source = _located(entry, name, file.parent, task)
                has_images |= isinstance(named := entry.peek("columns"), dict) and bool(named.get("images"))
                inputs.add(_read_as(entry, source, task))
                entry.finish({"the Hugging Face hub or local files are read": "*_url *file_name"})
            sources.append(source)
        splits[ours] = (key, sources)
    _mixing(keys, splits["data.train"][1], task)
    write_sources(keys, splits)
    _joining(keys, inputs)
    if has_images and file:
        llama_factory_images(keys, task, file.parent)
    keys.carry("max_samples", Count, "data.max_rows")
    held_out(keys, "val_size", "other rows than LLaMA-Factory would draw")
    keys.carry("cutoff_len", Count, "data.seq_len", 2048)
    _row_keys(keys, task, model)


def _located(entry: Keys, name: str, folder: Path, task: str) -> DatasetEntry:
    entry.refuse({"way to draw a sample of rows, other than a blend's weights": "num_samples"})
    hub, subset, split = entry.take("hf_hub_url", str), entry.take("subset", Name), entry.take("split", str, "train")
    if hub and task != "pretrain" and not entry.peek("folder"):
        return DatasetEntry(hub_path(hub, subset, split))
    elsewhere = hub or any(map(entry.peek, ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")))
    if elsewhere or not (file := entry.take("file_name", Name)):
        return DatasetEntry(wanted=f"local files of {name}")
    if split != "train":
        entry.lacks("split", f"way to take {split} of local files", "save those rows by themselves, and name that")
    return DatasetEntry(str(folder / file))


def _read_as(entry: Keys, source: DatasetEntry, task: str) -> tuple[str | None, str | None]:
    """Returns the columns of an Alpaca row's instruction and input."""
    layout = entry.take("formatting", Literal["alpaca", "sharegpt", "openai"], "alpaca")
    if entry.take("ranking", bool, False) != (task in ("dpo", "reward")):
        entry.fault("ranking", "must be true for the stages dpo and rm, and for no other; choose another dataset")
    # Once any column is named, the others have no default.
    columns = entry.inner("columns", entry.take("columns", Section, _COLUMNS))
    columns.refuse({"audio or video": "videos audios"})
    if (rating := columns.take("kto_tag", Name)) and task == "kto":
        source.fields["label"] = rating
    elif rating or task == "kto":
        columns.fault("kto_tag", "must be named for the stage kto, and for no other; choose another dataset")
    prompt, query, response, messages = (columns.take(name, Name) for name in _COLUMNS)
    history = columns.take("history", Name)
    if task == "pretrain":
        if layout != "alpaca" or not prompt or query:
            entry.lacks("columns", "pretraining on more than one column of text", "name one, as columns.prompt")
        source.fields["text"] = prompt
        columns.finish()
        return None, None
    source.is_chat, source.prompt_template = True, "chat"
    if layout != "alpaca":
        source.fields["messages"] = messages or _COLUMNS["messages"]
        tags = entry.inner("tags")
        for tag, meaning in _TAGS.items():
            name = tags.take(tag, str)
            if not (layout == "openai" and meaning == "call"):  # there, calls are in tool_calls
                check_name(tags, tag, meaning, name)
        tags.finish()
    else:
        if not (query or history):
            source.fields["prompt"] = prompt or _COLUMNS["prompt"]
        elif task in ("sft", "kto"):
            source.fields["instruction"] = prompt or _COLUMNS["prompt"]
            source.fields |= {"input": query} if query not in (None, "input") else {}
        elif prompt != "instruction" or query not in (None, "input"):
            entry.lacks("columns", "other names for the parts of a pair's prompt", "call them instruction and input")
        source.fields |= {"response": response} if response and task in ("sft", "kto") else {}
        if history not in (None, "history"):
            columns.lacks("history", "other name for that column", "rename it to history")
    for name in ("system", "tools", "chosen", "rejected", "images"):
        source.fields |= {name: column} if (column := columns.take(name, Name, name)) != name else {}
    columns.finish()
    return (prompt, query) if layout == "alpaca" else (None, None)


def _joining(keys: Keys, inputs: set[tuple[str | None, str | None]]) -> None:
    """LLaMA-Factory has one line break before an input, and we have two."""
    usual = ("instruction", "input")
    is_transformed = usual in inputs and all(prompt != "instruction" for prompt, _ in inputs - {usual})
    if is_transformed:
        keys.draft.set(
            "data.transform", f"{PROMPTS}:input_on_next_line", "as LLaMA-Factory joins instruction and input"
        )
    if any(query for _, query in inputs - ({usual} if is_transformed else set())):
        keys.note("columns.query", "check: it follows the prompt after a blank line, and not on the next line")


def _mixing(keys: Keys, sources: list[DatasetEntry], task: str) -> None:
    if keys.take("mix_strategy", str, "concat") == "concat" or len(sources) < 2:
        keys.drop("interleave_probs", "the datasets are joined, not interleaved")
        return
    shares = keys.take(
        "interleave_probs", Annotated[list[NonNegative], BeforeValidator(_by_commas)], [1] * len(sources)
    )
    if len(shares) != len(sources):
        keys.fault("interleave_probs", f"give one for each of the {len(sources)} datasets")
    for source, share in zip(sources, shares, strict=False):
        source.weight = share
    unit = {"dpo": "pairs", "reward": "pairs", "kto": "examples"}.get(task, "tokens, not of examples")
    keys.note("mix_strategy", f"check: weights are shares of {unit}, and an epoch is as long as all the sources")


def _row_keys(keys: Keys, task: str, model: str) -> None:
    draft = keys.draft
    if task == "pretrain":
        if not keys.take("packing", bool, True):
            keys.lacks("packing", "pretraining with one document to a row", "use task sft, which takes `text` rows")
        draft.set("data.bos", False, "LLaMA-Factory joins documents with end tokens alone")
        keys.drop("template", "documents have no template")
        return
    draft.set("data.too_long", "truncate", "a long example loses its end, where LLaMA-Factory truncates both parts")
    if task == "sft":
        packs = any([keys.take("packing", bool), keys.take("neat_packing", bool)])
        origin = "packing; examples never see each other, as with neat_packing" if packs else "packing"
        draft.set("data.pack", packs, origin)
        if keys.take("train_on_prompt", bool):
            draft.set("data.train_on_prompt", True, "train_on_prompt")
    if name := keys.take("template", Name):
        named_template(keys, "template", name, model, "name a .jinja file, or a model that has the template")
    # Only LLaMA-Factory's reasoning templates read the switch, and the others of their families end in _nothink.
    thinks = keys.take("enable_thinking", bool, None if not name or name.endswith("_nothink") else True)
    arguments = {} if thinks is None else {"enable_thinking": thinks}
    draft.set("data.template_args", arguments, "enable_thinking, or its default")
    if thinks is False:
        keys.note("enable_thinking", "check: it goes to the template, but reasoning is not removed from the rows")
