"""Our loss against torch's, and attention at new widths against known ones: python -m benchmarks.kernels"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn import functional

from trainer_core.launch.memory import peak_memory, reset_peak_memory
from trainer_core.model.kernels.attention import own_attention
from trainer_core.model.kernels.chunk_scores import Scoring, Squash, by_fused_softmax, by_softmax
from trainer_core.model.kernels.chunked_loss import chunked_loss
from trainer_core.model.kernels.cpu_products import fast_products

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)
Pass = Callable[[], torch.Tensor]


def seconds_of(forward: Pass) -> float:
    started = time.perf_counter()
    (result := forward().sum()).backward()
    result.item()
    return time.perf_counter() - started


def losses() -> None:
    rows, width, vocabulary = (8192, 2048, 49152) if ON_GPU else (4096, 256, 50257)
    hidden, weight = (
        (torch.randn(size, width, dtype=DTYPE, device=DEVICE) * spread).requires_grad_()
        for size, spread in ((rows, 1), (vocabulary, 0.02))
    )
    labels = torch.randint(vocabulary, (rows,), device=DEVICE)
    scoring = Scoring(Squash(), torch.compile(by_fused_softmax) if ON_GPU else by_softmax)
    ways: dict[str, Pass] = {"ours": partial(chunked_loss, hidden, weight, None, labels, scoring)}
    if hasattr(functional, "linear_cross_entropy"):  # from torch 2.13
        settings = {"reduction": "sum", "options": torch.nn.LinearCrossEntropyOptions()}
        ways["linear_cross_entropy"] = partial(functional.linear_cross_entropy, hidden, weight, labels, **settings)
    ways["whole logits"] = lambda: functional.cross_entropy((hidden @ weight.T).float(), labels, reduction="sum")
    times: dict[str, list[float]] = {name: [] for name in ways}
    memory = {}
    for name, forward in [*ways.items()] * 4:
        hidden.grad = weight.grad = None
        reset_peak_memory()
        before = peak_memory(DEVICE)
        times[name].append(seconds_of(forward))
        memory[name] = peak_memory(DEVICE) - before
    print(f"| Loss, {rows} x {width} x {vocabulary} | Time, to ours | Memory |\n|---|---|---|")
    for name, found in times.items():
        print(f"| {name} | {median(found[1:]) / median(times['ours'][1:]):.2f} | {memory[name] / 2**20:,.0f} MiB |")


def widths() -> None:
    def attend(length: int) -> torch.Tensor:
        inputs = torch.randn(3, 4, 8, length, 64, dtype=DTYPE, device=DEVICE, requires_grad=True)
        return functional.scaled_dot_product_attention(*inputs, is_causal=True)

    new, known = (median(seconds_of(partial(attend, length)) for length in range(500, 520)) for _ in range(2))
    print(f"\nAttention at a new width takes {new / known:.2f} times as long as at a known one")


if __name__ == "__main__":
    with fast_products(DEVICE), own_attention():
        losses()
    widths()
