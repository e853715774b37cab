"""The prompt format that a model was trained with. It is saved beside the weights, so that inference can use it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError
from trainer_core.model.location import adapter_folder, model_folder
from trainer_core.model.tokenizer import start_token
from trainer_core.recipe.model import Model

FORMAT_FILE = "prompt_format.json"
PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.]*)\}")
CHAT, BARE = "chat", "{prompt}"
_VERSION = 1


@dataclass(frozen=True)
class PromptFormat:
    prompt_template: str = CHAT
    """`chat` for the tokenizer's chat template, or else the text around a prompt."""
    template_args: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return self.prompt_template == CHAT

    @property
    def takes_one_message(self) -> bool:
        """Whether one user message can fill the template, which is false if it joins several columns."""
        return self.is_chat or len(set(PLACEHOLDER.findall(self.prompt_template))) == 1

    def save(self, folder: Path) -> None:
        text = json.dumps({"version": _VERSION, **asdict(self)}, indent=2, ensure_ascii=False, default=str)
        (folder / FORMAT_FILE).write_text(text + "\n", "utf-8")

    def around(self, prompt: str) -> str:
        return PLACEHOLDER.sub(lambda _: prompt, self.prompt_template)

    def render(self, tokenizer: Any, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> str:
        """Returns a chat as the model's input text. Without a generation prompt, the last message is left open."""
        if self.is_chat:
            ending = {
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": not add_generation_prompt,
            }
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **{**self.template_args, **ending}))
        text = ""
        for number, message in enumerate(messages, 1):
            if message["role"] == "user":
                text += self.around(message["content"])
            else:
                text += message["content"] + ("\n\n" if number < len(messages) else "")
        return text

    def fault_with(self, tokenizer: Any) -> str | None:
        """Returns the reason why `render` cannot work with this tokenizer, or None."""
        if self.is_chat and not tokenizer.chat_template:
            return "the tokenizer has no chat template"
        if not self.takes_one_message:
            return f"the model's prompts are {self.prompt_template!r}, which one message cannot fill"
        return None

    def served_parts(self, tokenizer: Any) -> list[str]:
        """Returns the text that a server puts before, between and after the placeholders of a text format."""
        parts = PLACEHOLDER.split(self.prompt_template)[::2] if self.takes_one_message else ["", ""]
        return [*parts[:-1], without_answers_space(tokenizer, parts[-1])]

    def as_jinja(self, tokenizer: Any) -> str | None:
        """Returns this format as a chat template that needs no arguments. A text format drops the earlier turns."""
        if not self.is_chat:
            start = "{{ bos_token }}" if start_token(tokenizer) else ""
            system = "{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\\n\\n' }}{% endif %}"
            parts = ("{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in self.served_parts(tokenizer))
            return start + system + "{{ messages[-1]['content'] }}".join(parts)
        if not tokenizer.chat_template:
            return None
        # Jinja drops the line break after a tag, which would otherwise be the template's own.
        named = (item for item in self.template_args.items() if item[0].isidentifier())
        settings = "".join(f"{{% set {name} = {value!r} %}}\n" for name, value in named)
        return settings + str(tokenizer.get_chat_template())


def without_answers_space(tokenizer: Any, prompt: str) -> str:
    """Drops a prompt's trailing space if the tokenizer joins it to the next word, as training gives it to the
    answer."""
    if not prompt.endswith(" "):
        return prompt
    alone, followed = (tokenizer.encode(text, add_special_tokens=False) for text in ("a: ", "a: a"))
    return prompt if followed[: len(alone)] == alone else prompt[:-1]


def stored_format(folder: Path, recipe: Mapping[str, Any] | None = None) -> PromptFormat | None:
    """Reads the format in an export or a checkpoint's assets. Without a file, it uses the run's `recipe`, if given."""
    if not (file := folder / FORMAT_FILE).is_file():
        data = (recipe or {}).get("data", {})
        if data.get("prompt_template") or data.get("template_args"):
            return PromptFormat(data.get("prompt_template") or CHAT, data.get("template_args") or {})
        return None
    try:
        stored = json.loads(file.read_bytes())
        if stored["version"] > _VERSION:
            raise UserError(f"{file} was written by a newer EnvTrainer; upgrade this one")
        template, arguments = stored["prompt_template"], dict(stored["template_args"])
        if template != CHAT and not PLACEHOLDER.search(template):
            raise ValueError("its prompt_template has no placeholder for the prompt")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {file} ({error!r:.200}); restore it from the run, or remove it") from None
    return PromptFormat(template, arguments)


def with_format_of(model: Model, assets: Path, recipe: Mapping[str, Any]) -> Model:
    """Returns a copy of the `model` section that carries the prompt format of a checkpoint's `assets` and `recipe`."""
    copy = model.model_copy()
    with suppress(UserError):  # damage is reported with the checkpoint
        copy._trained_format = stored_format(assets, recipe)
    return copy


def starting_format(model: Model) -> PromptFormat | None:
    """Returns the prompt format of the checkpoint or adapter that a launch starts from, or else that of its model."""
    if isinstance(model._trained_format, PromptFormat):
        return model._trained_format
    if (adapter := adapter_folder(model)) is not None and (found := stored_format(adapter)) is not None:
        return found
    return None if model.path is None else stored_format(model_folder(model, model.path))
