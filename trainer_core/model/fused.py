"""Finds fused tensors, such as a joint QKV projection, and where each matrix or vector lies inside them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer_core.model.adapters.expert_lora import AdaptedExperts
from trainer_core.model.experts import true_shape


@dataclass(frozen=True)
class Cut:
    """How one axis is split: a run of each of the `sizes` in turn, with that pattern repeated `repeats` times."""

    sizes: tuple[int, ...]
    repeats: int = 1

    @property
    def length(self) -> int:
        return self.repeats * sum(self.sizes)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Yields the start, count and size of each run of neighbouring parts of equal size."""
        start = 0
        for size, alike in groupby(self.sizes):
            count = len(list(alike))
            yield start, count, size
            start += count * size


@dataclass(frozen=True)
class Parts:
    """How a fused tensor's last two axes are split. Any earlier axes stack tensors that are split in the same way."""

    rows: Cut
    columns: Cut
    are_vectors: bool = False

    @property
    def largest(self) -> tuple[int, int]:
        return self.rows.repeats * max(self.rows.sizes), self.columns.repeats * max(self.columns.sizes)

    def blocks(self, tensor: Tensor) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        """Yields views that each hold parts of one shape, and the shape that turns each view into a stack of them."""
        rows, columns = self.rows, self.columns
        grid = tensor.view(-1, rows.repeats, sum(rows.sizes), columns.repeats, sum(columns.sizes))
        for top, down, height in rows.runs():
            for left, across, width in columns.runs():
                block = grid[:, :, top : top + down * height, :, left : left + across * width]
                block = block.unflatten(4, (across, width)).unflatten(2, (down, height)).permute(0, 2, 5, 1, 3, 4, 6)
                shape = rows.repeats * height, columns.repeats * width
                yield block, (-1, *(shape[1:] if self.are_vectors else shape))


def fused_tensors(model: nn.Module) -> dict[nn.Parameter, Parts]:
    found: dict[nn.Parameter, Parts] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parts := _stacked(module, name, parameter):
                found[parameter] = parts
    for module in model.modules():
        for name, layer in module.named_children():
            found.update(_in_layer(module, name, layer))
        if isinstance(module, AdaptedExperts):
            found.update(_in_adapted_experts(module, found))
    return found


def _whole(length: int) -> Cut:
    return Cut((length,))


def _equal(count: int, length: int) -> Cut:
    return Cut((length // count,) * count)


def _stacked(module: Any, name: str, tensor: nn.Parameter) -> Parts | None:
    """Returns the parts of stacked expert weights, or of vectors that are stored with more than one dimension."""
    if tensor.ndim < 2 or not tensor.numel():
        return None
    kind, (rows, columns) = type(module).__name__, true_shape(module, name)[-2:]
    is_gated = name.startswith("gate_up_proj")
    is_interleaved = not getattr(module, "is_concatenated", not kind.startswith("GptOss"))

    def outputs(length: int) -> Cut:
        if not is_gated:
            return _whole(length)
        return Cut((1, 1), length // 2) if is_interleaved else _equal(2, length)

    if name.endswith("bias") or kind.endswith("Norm") or (name != "weight" and tensor.numel() == columns):
        return Parts(_equal(rows, rows), outputs(columns), are_vectors=True)
    if kind == "DbrxExpertGLU":
        return Parts(_equal(module.moe_num_experts, rows), _whole(columns))
    if kind.endswith("GroupedLinear") and tensor.ndim == 2 and hasattr(module, "n_groups"):
        return Parts(_equal(module.n_groups, rows), _whole(columns))
    if tensor.ndim != 3 or not kind.endswith("Experts"):
        return None
    down = getattr(module, "down_proj", None)
    if is_gated and isinstance(down, Tensor) and rows == true_shape(module, "down_proj")[2]:
        return Parts(_whole(rows), outputs(columns))  # Llama 4 does not say that it is transposed
    return Parts(outputs(rows), _whole(columns))


def _in_layer(owner: nn.Module, name: str, layer: Any) -> Iterator[tuple[nn.Parameter, Parts]]:
    """Yields the parts of a linear layer whose output its `owner` splits, and of its LoRA B matrix."""
    base = getattr(layer, "base_layer", layer)
    if isinstance(base, Conv1D):
        outputs = base.nf
    elif not isinstance(outputs := getattr(base, "out_features", None) or getattr(base, "output_size", None), int):
        return
    cut = None
    with suppress(AttributeError):  # a model's own code may give the name to another kind of layer
        cut = _cut_of_outputs(owner, name, outputs)
    if cut is None or cut.length != outputs:
        return
    for key, tensor in layer.named_parameters():
        if tensor.shape == (outputs,):
            yield tensor, Parts(_whole(1), cut, are_vectors=True)
        elif key.removeprefix("base_layer.") == "weight" and isinstance(base, Conv1D):
            yield tensor, Parts(_whole(len(tensor)), cut)
        elif not key.startswith("lora_A.") and tensor.ndim > 1 and tensor.shape[-2] == outputs:
            yield tensor, Parts(cut, _whole(tensor.shape[-1]))


def _in_adapted_experts(adapted: Any, found: dict[nn.Parameter, Parts]) -> Iterator[tuple[nn.Parameter, Parts]]:
    """Yields the parts of an expert adapter. peft stacks the A matrices by rows, and interleaves the columns of B."""
    down, up = adapted.lora_A["default"].weight, adapted.lora_B["default"].weight
    weight, count = getattr(adapted._experts, adapted._key), adapted._count
    cuts = (found[weight].rows, found[weight].columns) if weight in found else ()
    outputs = next((cut for cut in cuts if len(cut.sizes) > 1), _whole(len(up)))
    yield down, Parts(_equal(count, len(down)), _whole(down.shape[1]))
    yield up, Parts(outputs, Cut((1,) * count, up.shape[1] // count))


def _cut_of_outputs(owner: Any, name: str, outputs: int) -> Cut | None:
    """Returns how the forward pass of each transformers model family splits the output of the layer `name`."""
    kind = type(owner).__name__
    if name in ("qkv_proj", "query_key_value", "c_attn", "Wqkv"):
        return _cut_of_attention(owner, kind, outputs)
    if kind.endswith(("Mixer", "MambaLayer")) and name in ("in_proj", "x_proj"):
        return _cut_of_mamba(owner, kind, name, outputs)
    match name:
        case "gate_up_proj":
            return _equal(2, outputs)
        case "input_linear" | "kv_proj" | "Wi" if kind.startswith(("GraniteMoe", "JetMoe", "ModernBert")):
            return None if kind.endswith("MoA") else _equal(2, outputs)
        case "in_proj" if kind.endswith("ShortConv"):
            return _equal(3, outputs)
        case "q_proj" if kind.startswith("Qwen"):  # from Qwen3-Next on, each head's query is followed by its gate
            return Cut((owner.head_dim,) * 2, owner.config.num_attention_heads)
        case "kv_a_proj_with_mqa":
            return Cut((owner.kv_lora_rank, outputs - owner.kv_lora_rank))
        case "kv_b_proj":
            head = owner.qk_nope_head_dim, owner.v_head_dim
            return Cut(head, outputs // sum(head))
        case "in_proj_qkv":
            return Cut((owner.key_dim, owner.key_dim, owner.value_dim))
        case "in_proj_qkvz":
            values = owner.value_dim // owner.num_k_heads
            return Cut((owner.head_k_dim, owner.head_k_dim, values, values), owner.num_k_heads)
        case "in_proj_ba":
            return Cut((owner.num_v_heads // owner.num_k_heads,) * 2, owner.num_k_heads)
    return None


def _cut_of_attention(owner: Any, kind: str, outputs: int) -> Cut | None:
    if kind.startswith(("GPT2", "Mpt")) or type(owner).__module__.endswith("modeling_openai"):
        return _equal(2 if getattr(owner, "is_cross_attention", False) else 3, outputs)
    if kind.startswith("CodeGen"):
        return Cut((outputs // 12,) * 3, 4)
    head = getattr(owner, "head_size", None) or owner.head_dim
    if kind.startswith(("Phi3", "Phi4", "Ergo", "Dbrx")):
        shared = head * (getattr(owner, "num_key_value_heads", None) or owner.config.num_key_value_heads)
        return Cut((outputs - 2 * shared, shared, shared))
    if kind.startswith("Falcon") and owner.new_decoder_architecture:
        return Cut((outputs // owner.num_kv_heads - 2 * head, head, head), owner.num_kv_heads)
    if kind.startswith(("Falcon", "GPTBigCode")) and owner.multi_query:
        return Cut((outputs - 2 * head, head, head))
    if kind.startswith(("Falcon", "GPTBigCode", "GPTNeoX", "Bloom", "Persimmon", "MiniMax")):
        return Cut((head,) * 3, outputs // (3 * head))
    return None


def _cut_of_mamba(owner: Any, kind: str, name: str, outputs: int) -> Cut:
    if name == "x_proj":
        return Cut((owner.time_step_rank, owner.ssm_state_size, owner.ssm_state_size))
    if kind.startswith("ZambaMamba"):
        return Cut((1, 1), outputs // 2)
    if outputs == 2 * owner.intermediate_size:
        return _equal(2, outputs)
    state = owner.n_groups * owner.ssm_state_size
    return Cut((owner.intermediate_size, owner.intermediate_size, state, state, owner.num_heads))
