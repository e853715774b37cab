"""Writes a GGUF file a tensor at a time, and a Modelfile beside it."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Kind

from trainer_core.errors import UserError
from trainer_core.export.gguf.modelfile import modelfile
from trainer_core.export.gguf.vocabulary import add_vocabulary, read_tokenizer
from trainer_core.export.gguf.weights import Decoder, unsupported
from trainer_core.export.safetensors import Weights
from trainer_core.model.adapters.adapter_files import BASE_CONFIG
from trainer_core.model.exported import is_adapter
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
    config = folder / BASE_CONFIG if is_adapter(folder) else folder
    Decoder(transformers.AutoConfig.from_pretrained(config, trust_remote_code=False))
    read_tokenizer(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))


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
    if not all((assets / name).is_file() for name in ("config.json", "tokenizer_config.json")):
        raise unsupported("a model without a transformers config and tokenizer")
    config, tokenizer = (
        transformers.AutoConfig.from_pretrained(assets),
        transformers.AutoTokenizer.from_pretrained(assets),
    )
    decoder, (kind, file_type) = Decoder(config), _FORMATS[precision]
    trained = stored_format(assets, manifest.recipe) or PromptFormat()
    if not trained.takes_one_message:
        notice(f"the model's prompts join several columns, so write each message as {trained.prompt_template!r}")
    template = trained.as_jinja(tokenizer)
    with closing(gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[decoder.architecture])) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        decoder.describe(writer)
        add_vocabulary(writer, tokenizer, template, config.vocab_size, _stops(assets, tokenizer.eos_token_id), notice)
        weights = Weights(manifest, merge=True, base_path=base_path, earlier=earlier)
        _write_tensors(writer, decoder, weights, kind)
    weights.report(notice)
    if (text := modelfile(file.name, tokenizer, trained, notice)) is not None:
        file.with_name("Modelfile").write_text(text, encoding="utf-8")


def _stops(assets: Path, end: int | None) -> list[int]:
    has_own = (assets / "generation_config.json").is_file()
    stops = transformers.GenerationConfig.from_pretrained(assets).eos_token_id if has_own else None
    # The tokenizer's end token comes first, because a chat template's `eos_token` refers to the first one.
    found = [end, *(stops if isinstance(stops, list) else [stops])]
    return [token for token in dict.fromkeys(found) if token is not None]


def _kind_for(shape: Shape, wanted: Kind) -> Kind:
    if len(shape) == 1:
        return Kind.F32
    return Kind.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _write_tensors(writer: gguf.GGUFWriter, decoder: Decoder, weights: Weights, wanted: Kind) -> None:
    constants = decoder.constants()
    kinds = {name: _kind_for(shape, wanted) for name, shape in weights.shapes.items()}
    for name, constant in constants.items():
        writer.add_tensor_info(name, constant.shape, np.dtype(np.float32), constant.nbytes)
    for name, kind in kinds.items():
        stored = gguf.quant_shape_to_byte_shape(weights.shapes[name], kind)
        writer.add_tensor_info(decoder.name_of(name), stored, np.dtype(np.uint8), math.prod(stored), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for constant in constants.values():
        writer.write_tensor_data(constant.numpy())
    for name, kind in kinds.items():
        weight = decoder.reordered(name, weights.read(name, torch.float32))
        if kind == Kind.F16 and weight.abs().max() > torch.finfo(torch.float16).max:
            raise UserError(f"{name} has values too large for fp16; use --precision bf16")
        writer.write_tensor_data(gguf.quantize(weight.numpy(), kind))
