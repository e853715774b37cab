"""Axolotl's `datasets`, by their types."""

from pathlib import Path, PurePath
from typing import Literal

from trainer_core.recipe.convert.keys import Keys, Name, Section, exists
from trainer_core.recipe.convert.sources import (
    PROMPTS,
    DatasetEntry,
    check_name,
    hub_path,
    named_template,
    write_sources,
)
from trainer_core.recipe.convert.trainer_arguments import held_out
from trainer_core.recipe.secrets import without_secrets
from trainer_core.recipe.values import Count, Texts

_FILES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zst")
_LOADERS = ("json", "csv", "text", "parquet", "arrow")
# The types `chatml.NAME` and `llama3.NAME`, and the column of each one's prompt.
_SHARED_COLUMNS: dict[str, str | None] = {"intel": "question", "prompt_pairs": "prompt", "ultra": "prompt"}
_PROMPT_COLUMNS = {
    "dpo": _SHARED_COLUMNS | {"icr": "input", "argilla_chat": None},
    "kto": _SHARED_COLUMNS | {"argilla": "instruction"},
}
_LACKING = {
    "training on one shard of the data": "shards",
    "way to skip the first rows": "skip",
    "way to drop system messages, other than data.transform": "drop_system_message",
    "loss on parts of a message": "message_field_training_detail",
    "distillation": "logprobs_field",
    "way to read an earlier revision of a dataset, other than a local copy": "revision",
}
_NO_KEY_NEEDED = {
    "formats are detected from file names and first bytes; see data.format": "ds_type",
    "a dataset's own code is never run": "trust_remote_code",
    "reasoning is given to the chat template in the form that it takes": "split_thinking template_thinking_key",
}
# A template's name or None, and its text or file or None.
Template = tuple[str | None, str | None]


def data_keys(keys: Keys, task: str, model: str) -> None:
    draft, templates = keys.draft, set[Template]()
    default = (keys.take("chat_template", str), keys.take("chat_template_jinja", str))
    train = "pretraining_dataset" if task == "pretrain" else "datasets"
    splits, alpaca = {}, False
    for ours, key, split in (("data.train", train, "train"), ("data.valid", "test_datasets", "test")):
        given, sources = keys.take(key, list[Section] | str, []), []
        for number, values in enumerate([{"path": given}] if isinstance(given, str) else given):
            entry = keys.inner(f"{key}.{number}", values)
            if entry.peek("revision") == "main":
                entry.drop("revision", "it is the default")
            entry.refuse(_LACKING)
            source, kind = _located(entry, split, task), entry.take("type", str | Section)
            own = (entry.take("chat_template", str), entry.take("chat_template_jinja", str))
            fixed = _read_as(entry, source, kind, task)
            if source.is_chat:
                templates.add((fixed, None) if fixed else own if any(own) else default)
            alpaca |= kind == "alpaca"
            entry.finish(_NO_KEY_NEEDED)
            sources.append(source)
        splits[ours] = (key, sources)
    write_sources(keys, splits)
    if alpaca:
        if any({"instruction", "output"} <= set(one.fields.values()) for _, some in splits.values() for one in some):
            keys.lacks(train, "way to tell Alpaca rows from others with the same columns", "rename those of the others")
        why = "type alpaca: its preamble and headings, for rows with an instruction and an output"
        draft.set("data.transform", f"{PROMPTS}:alpaca", why)
    _template_keys(keys, templates, default, model)
    held_out(keys, "val_set_size", "other rows than Axolotl would hold out")
    keys.carry("sequence_len", Count, "data.seq_len", 512)
    if task == "pretrain":
        apart = keys.take("sample_packing", bool, False) and keys.take("pretrain_multipack_attn", bool, True)
        draft.set("data.separate_documents", apart, "sample_packing and pretrain_multipack_attn; rows are always full")
        draft.set("data.bos", None, "as the tokenizer does")
        keys.drop("train_on_inputs", "every token of a document trains")
        return
    if task == "sft":
        keys.carry("sample_packing", bool, "data.pack", False)
        if keys.take("train_on_inputs", bool):
            draft.set("data.train_on_prompt", True, "train_on_inputs")
    long = keys.take("excess_length_strategy", Literal["drop", "truncate", "raise"], "drop")
    if long == "raise":
        draft.ask("data.too_long", "drop or truncate, since no setting stops the run at one long row", "")
    else:
        draft.set("data.too_long", long, "excess_length_strategy, or its default")


def _located(entry: Keys, default_split: str, task: str) -> DatasetEntry:
    path, files = entry.take("path", Name, ""), entry.take("data_files", Texts, [])
    if not path or any("://" in name for name in (path, *files)):
        return DatasetEntry(wanted="local files, in place of an address" if path else "a dataset has no path")
    is_local = exists(Path(path)) or path.startswith((".", "/", "~")) or path.endswith(_FILES) or path.count("/") > 1
    if files and not (is_local or path in _LOADERS):
        return DatasetEntry(wanted=f"a local copy of {', '.join(files)}, from {path}")
    if files or (is_local and (task == "pretrain" or PurePath(path).suffix or not entry.peek("split"))):
        if (split := entry.take("split", str, "train")) != "train":
            entry.lacks("split", f"way to take {split} of local files", "save those rows by themselves, and name that")
        return DatasetEntry(files[0] if len(files) == 1 else files or path)
    on_hub = hub_path(path, entry.take("name", Name), entry.take("split", str, default_split))
    if task == "pretrain":
        return DatasetEntry(wanted=f"local files of {on_hub.removeprefix('hf:')}, or {on_hub} to download all of it")
    return DatasetEntry(on_hub)


def _read_as(entry: Keys, source: DatasetEntry, kind: str | Section | None, task: str) -> str | None:
    """Returns the chat template that the type has written into it, if any."""
    family, _, variant = kind.partition(".") if isinstance(kind, str) else ("", "", "")
    if (kind in ("completion", "pretrain") and task in ("sft", "pretrain")) or (kind is None and task == "pretrain"):
        source.fields["text"] = entry.take("field", Name) or entry.take("text_column", Name, "text")
    elif (kind, task) == (None, "sft"):
        pass  # token ids
    elif kind is None or (kind, task) in (("alpaca", "sft"), ("passthrough.default", "dpo")):
        source.prompt_template = "{prompt}"  # never a chat, whatever the model or the other sources are
    elif isinstance(kind, dict) and task in ("sft", "dpo"):
        (_own_format if task == "sft" else _own_pair_format)(entry.inner("type", kind), source)
    elif (kind, task) == ("chat_template", "sft"):
        _chat(entry, source, messages="messages")
    elif task == "dpo" and family == "chat_template" and variant in ("", "default", "argilla_chat"):
        _chat(entry, source, messages=None if variant == "argilla_chat" else "messages")
        _renamed(entry, source, "chosen", "rejected")
    elif family in ("chatml", "llama3") and variant in _PROMPT_COLUMNS.get(task, ()):
        source.is_chat, source.prompt_template = True, "chat"
        source.fields |= {"prompt": column} if (column := _PROMPT_COLUMNS[task][variant]) else {}
        return family
    elif (kind, task) == ("bradley_terry.chat_template", "reward"):
        source.is_chat, source.prompt_template, source.fields = True, "chat", {"prompt": "input"}
    else:
        fix = "choose another type, and build the text in data.prompt_template or data.transform"
        entry.lacks("type", f"prompt format {kind if isinstance(kind, str) else 'of this kind'} for {task}", fix)
    return None


def _renamed(entry: Keys, source: DatasetEntry, *names: str) -> None:
    source.fields |= {name: column for name in names if (column := entry.take(f"field_{name}", Name, name)) != name}


def _chat(entry: Keys, source: DatasetEntry, messages: str | None) -> None:
    source.is_chat = True
    if messages:
        source.fields["messages"] = entry.take("field_messages", Name, messages)
    _renamed(entry, source, "tools")
    for meaning, name in entry.take("message_property_mappings", dict[str, str], {}).items():
        if name != meaning:
            check_name(entry, "message_property_mappings", meaning.replace("reasoning_content", "reasoning"), name)
    named = {"message_field_role": "role", "message_field_content": "content"}
    for key, meaning in (named | {"field_thinking": "reasoning", "message_field_training": "switch"}).items():
        check_name(entry, key, meaning, entry.take(key, str))
    for role, names in entry.take("roles", dict[str, Texts], {}).items():
        for name in names:
            check_name(entry, "roles", role, name)
    trained = entry.take("roles_to_train", Texts, ["assistant"])
    if "assistant" not in trained or not set(trained) <= {"assistant", "gpt"}:
        entry.lacks("roles_to_train", "choice of the roles that train", "train the assistant, or set train_on_inputs")
    for key in ("train_on_eos", "train_on_eot"):
        if entry.take(key, str, "turn") != "turn":
            entry.lacks(key, "rule for end tokens other than `turn`")


def _own_format(form: Keys, source: DatasetEntry) -> None:
    with_input, without = form.take("format", str), form.take("no_input_format", str)
    if with_input not in (None, without) or without is None:
        fix = "make it the same as no_input_format, and build the text in data.transform"
        form.lacks("format", "prompt format that depends on whether a row has an input", fix)
        return
    try:
        system = form.take("system_prompt", str, "")
        opening = form.take("system_format", str, "{system}").format(system=system)
        source.prompt_template = (opening if system else "") + without.format(instruction="{prompt}")
    except (LookupError, ValueError, AttributeError, TypeError):
        form.fault("no_input_format", "it may hold only {instruction}, and system_format only {system}")
    source.fields["prompt"] = form.take("field_instruction", Name, "instruction")
    source.fields["response"] = form.take("field_output", Name, "output")
    form.finish(
        {"this column is not read automatically; name its column in data.prompt_template": "field_system field_input"}
    )


def _own_pair_format(form: Keys, source: DatasetEntry) -> None:
    source.fields["prompt"] = form.take("field_prompt", Name, "prompt")
    _renamed(form, source, "chosen", "rejected")
    system = form.take("field_system", Name, "system")
    source.prompt_template = form.take("prompt_format", str, "{prompt}").replace("{system}", f"{{{system}}}")
    for side in ("chosen", "rejected"):
        if form.take(f"{side}_format", str, f"{{{side}}}") != f"{{{side}}}":
            form.lacks(f"{side}_format", "text around an answer", "remove it, and add that text in data.transform")
    form.finish()


def _template_keys(keys: Keys, used: set[Template], default: Template, model: str) -> None:
    if not used:
        if any(default):
            keys.note("chat_template" if default[0] else "chat_template_jinja", "no dataset's type uses it")
        return
    if len(used) > 1:
        keys.lacks("datasets", "chat template for each dataset", "give them all the same")
    if keys.take("default_system_message", str):
        keys.lacks("default_system_message", "default system message", "write it into the rows or the template")
    arguments = keys.take("chat_template_kwargs", Section, {})
    keys.draft.set("data.template_args", without_secrets(arguments), "chat_template_kwargs, or its default")
    name, jinja = used.pop()
    if jinja and "{" not in jinja:
        keys.draft.set("model.chat_template", jinja, "chat_template_jinja")
    elif jinja:
        keys.draft.ask("model.chat_template", "a .jinja file with the text of chat_template_jinja", "")
    elif name and not name.startswith("tokenizer_default"):
        exactly = f"name Axolotl's utils/chat_templates/templates/{name}.jinja to use the same template"
        named_template(keys, "chat_template", name, model, exactly)
