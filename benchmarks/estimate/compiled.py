"""A `torch.compile` that counts the kernels which inductor fuses, and neither builds nor runs them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.exc import InductorError
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.estimate.ledger import blank, counts, flops_of
from tests.harness.shadow.tensors import place

_real_compile = torch.compile


def counting_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = _real_compile(function, backend=_backend, fullgraph=True, dynamic=False)
    settings = {"force_non_lazy_backward_lowering": True, "enable_autograd_cache": False}

    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes(), _pop_mode_temporarily(), torch._functorch.config.patch(settings):
            return compiled(*args, **kwargs)

    return call


def _backend(module: torch.fx.GraphModule, inputs: Any) -> Any:
    return compile_fx(module, inputs, inner_compile=_counted)


def _counted(module: torch.fx.GraphModule, inputs: Any, **settings: Any) -> Callable[[list[Any]], Any]:
    work: Counter[str] = Counter()
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            values = torch.fx.map_arg(node.args, lambda argument: argument.meta["val"])
            work.update(flops_of(node.target.overloadpacket.__name__, values))
    places = {node: number for number, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    outputs = [places.get(node, node and node.meta["val"]) for node in module.graph.output_node().args[0]]

    def count(kernels: list[Any]) -> None:
        work["bytes"] = sum(kernel.get_read_write_buffers_sizes() for kernel in kernels if not _is_product(kernel))
        raise InterruptedError("nothing is to be built")

    try:
        with config.patch(_post_fusion_custom_pass=count, fx_graph_cache=False):
            compile_fx_inner(module, inputs, **settings)
    except InductorError:
        if "bytes" not in work:
            raise

    def run(given: list[Any]) -> Any:
        counts.update(work)
        return [given[like] if isinstance(like, int) else None if like is None else _result(like) for like in outputs]

    run._boxed_call = True
    return run


def _is_product(kernel: Any) -> bool:
    operator = getattr(getattr(kernel, "node", None), "op_overload", None)
    return kernel.is_extern() and (operator is None or any(name in str(operator) for name in ("mm", "attention")))


def _result(like: torch.Tensor) -> torch.Tensor:
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    place(made)
    return blank(made)
