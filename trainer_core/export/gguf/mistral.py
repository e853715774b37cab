"""Mistral's own SentencePiece files as a transformers tokenizer, with the chat format that mistral-common gives."""

from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import normalizers
from transformers.tokenization_utils_base import generate_merges

from trainer_core.export.gguf.pieces import SPACE
from trainer_core.export.gguf.weights import unsupported
from trainer_core.model.mistral_tokenizer import MistralTokenizer

# SentencePiece itself puts the space after a control token.
_TEMPLATE = """\
{%- set system = messages[0]['content'] if messages[0]['role'] == 'system' else '' %}
{%- set turns = messages[1:] if messages[0]['role'] == 'system' else messages %}
{%- set users = namespace(last=0) %}
{%- for turn in turns %}{% if turn['role'] == 'user' %}{% set users.last = loop.index0 %}{% endif %}{% endfor %}
{{- bos_token }}
{%- if system and version == 7 %}{{ '[SYSTEM_PROMPT]' + system + '[/SYSTEM_PROMPT]' }}{% endif %}
{%- set gap = ' ' if version == 1 else '' %}
{%- for turn in turns %}
    {%- if turn['role'] == 'user' %}
        {%- set has_system = system and version < 7 and loop.index0 == (0 if version == 1 else users.last) %}
        {{- '[INST]' + gap + (system + '\\n\\n' if has_system else '') + turn['content'] + gap + '[/INST]' }}
    {%- else %}
        {{- (gap + turn['content'] if version == 1 else turn['content'].rstrip(' ')) + eos_token }}
    {%- endif %}
{%- endfor %}"""
_VERSIONS = {"v1": 1, "v2": 2, "v3": 3, "v7": 7}


def as_transformers(file: Path) -> Any:
    text = None if file.suffix == ".json" else MistralTokenizer(file).native.instruct_tokenizer.tokenizer
    if text is None or (version := text.version.value) not in _VERSIONS:
        raise unsupported(f"Mistral's {file.name}, only its SentencePiece files of versions 1 to 7")
    from sentencepiece import SentencePieceProcessor

    source = SentencePieceProcessor(model_file=str(file))
    ids = {source.id_to_piece(number): number for number in range(source.vocab_size())}
    merges = generate_merges(ids, {piece: source.get_score(number) for piece, number in ids.items()})
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    made.add_special_tokens([piece for piece, number in ids.items() if source.is_control(number)])
    start, end, unknown = map(source.id_to_piece, (source.bos_id(), source.eos_id(), source.unk_id()))
    made.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, ids[start])])
    template = f"{{%- set version = {_VERSIONS[version]} %}}\n{_TEMPLATE}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token=start, eos_token=end, unk_token=unknown, chat_template=template
    )
