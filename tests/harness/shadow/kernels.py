"""The operators that torch has for GPUs alone, written out in fp32."""

import torch

from tests.harness.shadow.log import note_fault

_library = torch.library.Library("aten", "IMPL")


def register():
    _library.impl("mm.dtype", lambda left, right, dtype: (left.float() @ right.float()).to(dtype), "CPU")
    _library.impl("_flash_attention_forward", _flash_forward, "CPU")
    _library.impl("_flash_attention_backward", _flash_backward, "CPU")


def _by_head(tensor, heads):
    return tensor.float().transpose(0, 1).repeat_interleave(heads // tensor.shape[1], 0)


def _examples_and_places(tensor, offsets, longest):
    """Places count back from the end, since flash-attention aligns an example's last query with its last key."""
    if offsets.dtype != torch.int32 or offsets[0] != 0 or offsets[-1] != len(tensor) or offsets.diff().max() > longest:
        note_fault("flash attention with wrong offsets")
    example = torch.arange(len(offsets) - 1).repeat_interleave(offsets.diff())
    return example, torch.arange(len(tensor)) - offsets[example + 1]


def _scores(query, key, spans, causal, settings):
    """With the window as flash-attention documents it: key j is seen from i if i - left <= j <= i + right."""
    if query.dtype.itemsize != 2 or key.dtype != query.dtype or query.stride(-1) != 1:
        note_fault("flash attention on types or strides that it does not take")
    (asking, i), (asked, j) = map(_examples_and_places, (query, key), spans[:2], spans[2:])
    seen = asking[:, None] == asked
    left, right = settings.get("window_size_left", -1), 0 if causal else settings.get("window_size_right", -1)
    seen = seen if right < 0 else seen & (j <= i[:, None] + right)
    seen = seen if left < 0 else seen & (j >= i[:, None] - left)
    heads, scale = query.shape[1], settings.get("scale") or query.shape[-1] ** -0.5
    return (_by_head(query, heads) @ _by_head(key, heads).mT * scale).masked_fill(~seen, -torch.inf), scale


def _flash_forward(query, key, value, *more, **settings):
    scores, _ = _scores(query, key, more[:4], more[5], settings)
    output = (scores.softmax(-1) @ _by_head(value, query.shape[1])).transpose(0, 1).to(query.dtype).contiguous()
    return output, scores.logsumexp(-1), *(torch.zeros(size, dtype=torch.uint64) for size in (2, (), 0))


def _flash_backward(upstream, query, key, value, _output, _sums, *more, **settings):
    scores, scale = _scores(query, key, more[:4], more[5], settings)
    weights = scores.softmax(-1)
    seeing, queries, keys, values = (_by_head(tensor, query.shape[1]) for tensor in (upstream, query, key, value))
    by_weight = seeing @ values.mT
    by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * scale
    found = (by_score @ keys, by_score.mT @ queries, weights.mT @ seeing)
    return tuple(
        part.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype).contiguous()
        for part, like in zip(found, (query, key, value), strict=True)
    )
