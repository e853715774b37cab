"""Writes a GGUF file a tensor at a time, and a Modelfile beside it."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from trainer_core.errors import UserError
from trainer_core.export.gguf.modelfile import modelfile
from trainer_core.export.gguf.vocabulary import Vocabulary
from trainer_core.export.gguf.weights import Decoder, decoder_in
from trainer_core.export.safetensors import Weights
from trainer_core.model.generation_config import stops_in
from trainer_core.model.prompt_format import PromptFormat, stored_format
from trainer_core.model.weights.slices import Shape
from trainer_core.run.checkpoints.manifest import Manifest

_FORMATS = {
    "fp32": (Kind.F32, gguf.LlamaFileType.ALL_F32),
    "fp16": (Kind.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def check_supported(folder: Path) -> None:
    """Raises UserError if `export_gguf` cannot write the architecture or the tokenizer of an exported model."""
    decoder_in(folder)
    Vocabulary(folder, stored_format(folder) or PromptFormat())


def export_gguf(
    manifest: Manifest,
    file: Path,
    precision: str,
    base_path: str | None,
    notice: Callable[[str], None],
    earlier: Sequence[Manifest] = (),
) -> None:
    """Writes the checkpoint to `file`, with a Modelfile beside it. An adapter is merged into its base."""
    assets = manifest.assets
    decoder, (kind, file_type) = decoder_in(assets), _FORMATS[precision]
    trained = stored_format(assets, manifest.recipe) or PromptFormat()
    vocabulary = Vocabulary(assets, trained)
    for text in decoder.notices:
        notice(text)
    if not trained.takes_one_message:
        notice(f"the model's prompts join several columns, so write each message as {trained.prompt_template!r}")
    with closing(gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[decoder.architecture])) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        decoder.describe(writer)
        vocabulary.write(writer, decoder.config.vocab_size, _stops(assets, vocabulary.tokenizer.eos_token_id), notice)
        weights = Weights(manifest, merge=True, base_path=base_path, earlier=earlier)
        _write_tensors(writer, decoder, weights, kind)
    weights.report(notice)
    text = modelfile(file.name, vocabulary.tokenizer, trained, notice, vocabulary.opening)
    file.with_name("Modelfile").write_text(text, encoding="utf-8")


def _stops(assets: Path, end: int | None) -> list[int]:
    stops = stops_in(assets) if (assets / "generation_config.json").is_file() else []
    # The tokenizer's end token comes first, because a chat template's `eos_token` refers to the first one.
    return [token for token in dict.fromkeys([end, *stops]) if token is not None]


def _kind_for(shape: Shape, wanted: Kind) -> Kind:
    if len(shape) == 1:
        return Kind.F32
    return Kind.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _write_tensors(writer: gguf.GGUFWriter, decoder: Decoder, weights: Weights, wanted: Kind) -> None:
    constants = decoder.constants()
    names = {name: theirs for name in weights.shapes if (theirs := decoder.name_of(name))}
    kinds = {name: _kind_for(weights.shapes[name], wanted) for name in names}
    for name, constant in constants.items():
        writer.add_tensor_info(name, constant.shape, np.dtype(np.float32), constant.nbytes)
    for name, kind in kinds.items():
        stored = gguf.quant_shape_to_byte_shape(weights.shapes[name], kind)
        writer.add_tensor_info(names[name], stored, np.dtype(np.uint8), math.prod(stored), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for constant in constants.values():
        writer.write_tensor_data(constant.numpy())
    for name, kind in kinds.items():
        weight = decoder.stored(name, weights.read(name, torch.float32))
        if kind == Kind.F16 and weight.abs().max() > torch.finfo(torch.float16).max:
            raise UserError(f"{name} has values too large for fp16; use --precision bf16")
        writer.write_tensor_data(gguf.quantize(weight.numpy(), kind))
