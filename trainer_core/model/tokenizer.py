"""Applies the recipe's added tokens and chat template to a tokenizer. The export includes the changed tokenizer."""

import json
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of, whole_digest
from indexed_data.text import read_text
from indexed_data.tokenizer import Tokenizer, load_tokenizer
from indexed_data.tokenizer.base import PROBE
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.model.location import revision_of
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import expand_path

_VERSION = 1
PROCESSOR_TEMPLATE = "chat_template.json"
"""Where older vision-language models keep their template. Their processors read it, and their tokenizers do not."""
_PLAIN = Path(__file__).with_name("plain_chat.jinja")


def files_of(tokenizer: Tokenizer) -> Path:
    """Returns a cached folder with the tokenizer's files. The folder's name changes when the files do."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save(scratch)
        digests = {str(p.relative_to(scratch)): whole_digest(p) for p in Path(scratch).rglob("*") if p.is_file()}
    return cached_folder("tokenizer-files", digest_of(digests, tokenizer.cache_key), tokenizer.save)


def start_token(tokenizer: Any) -> list[int]:
    """Returns the BOS id in a list if this transformers tokenizer adds it. Many define one but never add it."""
    start = [tokenizer.bos_token_id]
    return start if tokenizer("a")["input_ids"][:1] == start else []


def extends(tokenizer: Tokenizer, other: Tokenizer) -> bool:
    """Whether `tokenizer` is `other` with more tokens, another chat template or other special tokens."""
    own, theirs = (one.encode_batch([PROBE])[0].tolist() for one in (tokenizer, other))
    if own != theirs or tokenizer.vocab_size < other.vocab_size:
        return False
    has, other_has = ((files_of(one) / "chat_template.jinja").exists() for one in (tokenizer, other))
    return tokenizer.vocab_size > other.vocab_size or has or not other_has


def changed(tokenizer: Tokenizer, section: Model) -> Tokenizer:
    original = files_of(tokenizer)
    source = None if section.chat_template is None else _template_source(section, section.chat_template)

    def fill(folder: Path) -> None:
        from transformers import AutoTokenizer

        # A template and added tokens are text, in which special tokens must be found.
        made = AutoTokenizer.from_pretrained(original, split_special_tokens=False)
        made.add_tokens(section.add_tokens, special_tokens=True)
        for role, token in section.special_tokens.items():
            if section.lora is not None and token not in made.get_vocab():
                if role == "pad_token":  # training needs none, and the base would have no row for it
                    continue
                fix = "name it in model.add_tokens too, which trains the embeddings, or choose a token that it has"
                raise UserError(Problem(f"the tokenizer has no {token}; {fix}", f"model.special_tokens.{role}"))
            made.add_special_tokens({role: token})
        if isinstance(source, Path):
            made.chat_template = AutoTokenizer.from_pretrained(source).chat_template
            if not made.chat_template:
                message = f"{section.chat_template} has no chat template; name a tokenizer that has one, or `plain`"
                raise UserError(Problem(message, "model.chat_template"))
        elif source is not None:
            opening = "{{- bos_token -}}\n" if section.chat_template == "plain" and start_token(made) else ""
            made.chat_template = opening + source
        made.save_pretrained(folder)

    template = source.name if isinstance(source, Path) else source
    roles = [section.special_tokens, section.lora is None] if section.special_tokens else []
    key = digest_of(_VERSION, original.name, section.add_tokens, template, version("transformers"), *roles)
    result = load_tokenizer(str(cached_folder("changed-tokenizers", key, fill)))
    result.name = tokenizer.name
    return result


def _template_source(section: Model, name: str) -> str | Path:
    """Returns a chat template's text, or the folder of the tokenizer that has it."""
    path = _PLAIN if name == "plain" else Path(expand_path(name))
    if (path / PROCESSOR_TEMPLATE).is_file():
        path /= PROCESSOR_TEMPLATE
    if not path.is_file():
        with blaming("model.chat_template"):
            return files_of(load_tokenizer(expand_path(name), revision=revision_of(section, name)))
    try:
        text = read_text(path)
    except (OSError, ValueError) as error:
        raise UserError(Problem(f"cannot read {path}: {error}; save it as UTF-8", "model.chat_template")) from None
    if path.suffix != ".json":
        return text
    with suppress(ValueError, KeyError, TypeError):
        if isinstance(template := json.loads(text)["chat_template"], str):
            return template
    message = f'{path} is not JSON of the form {{"chat_template": TEXT}}; fix it, or name a .jinja file'
    raise UserError(Problem(message, "model.chat_template"))
