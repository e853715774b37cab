"""A task's model as an engine receives it: patched, frozen where asked, and with no storage."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from indexed_data.digests import digest_of
from trainer_core.errors import Problem, UserError, refuse
from trainer_core.model import frozen
from trainer_core.model.adapters.lora import Adapter, Readers
from trainer_core.model.adapters.nf4 import quantize_layers
from trainer_core.model.adapters.nf4_experts import quantize_experts
from trainer_core.model.companions import Pretrained, Reference
from trainer_core.model.experts import idle_expert_weights
from trainer_core.model.groups import freeze
from trainer_core.model.towers import frozen_towers, has_towers
from trainer_core.model.weights.fresh import FreshWeights
from trainer_core.model.weights.meta import materialize, parameters_on_meta
from trainer_core.model.weights.pretrained import PretrainedWeights
from trainer_core.model.weights.slices import WEIGHT, Flat, Region, Shape, cut
from trainer_core.model.weights.source import StateLayout
from trainer_core.plugins.task import Task
from trainer_core.startup.adapter_origin import other_base
from trainer_core.startup.companion_weights import CompanionWeights
from trainer_core.startup.patching import Patching


class Blueprint:
    """The model, and a reader of the weights that it starts from."""

    def __init__(
        self, task: Task, hook: Any, continued: bool, dtype: torch.dtype = torch.float32, with_companions: bool = True
    ) -> None:
        recipe = self._recipe = task.recipe
        self._hook = hook
        self._published: PretrainedWeights | None = None
        self._heads: list[str] = []
        self._drawing = set[object]()
        self.device = torch.device("cpu")
        """Where weights are quantised as they are read."""
        self.adapter: Adapter | None = None
        self.lost_changes: list[Problem] = []
        """A plugin's changes to the model that have no effect. They are errors in a new run, and notes on a resume."""
        companions = task.companions() if with_companions else {}
        references = [name for name, one in companions.items() if isinstance(one, Reference)]
        leans_on_start = recipe.model.lora is not None or bool(references)
        refuse(() if continued else other_base(recipe.model))  # a checkpoint knows its own base
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            with parameters_on_meta() as constructed:
                self.model = task.model().train(task.uses_dropout and not references)
            # Otherwise a checkpoint holds every weight, so a continued run neither downloads nor needs the first ones.
            readers = self._first_readers(constructed, task) if leans_on_start or not continued else {}
            self.towers = frozen_towers(self.model, recipe.model) if task.text_only else []
            unused = {one for name in self.towers for one in self.model.get_submodule(name).parameters()}
            idle_weights = sum(one.numel() for one in unused) + idle_expert_weights(self.model)
            in_nf4 = set(map(self.model.get_parameter, self._published.in_nf4 if self._published else ()))
            if recipe.model.lora is None:
                for parameter in unused:
                    parameter.requires_grad_(False)
            else:
                self.adapter = Adapter(self.model, recipe.model, task.heads, self.towers, recipe.seed)
                readers |= self.adapter.readers
                if references:
                    frozen.attach_starting_adapter(self.model, references, self.adapter.modules, self.adapter.dropouts)
            if hook.trainer_model_built.get_hookimpls():
                patching = Patching(self.model, lambda: hook.trainer_model_built(model=self.model, recipe=recipe))
                self.lost_changes = list(patching.lost_changes(task.uses_model_loss))
                refuse(() if continued else self.lost_changes)
                readers = {one: read for one, read in readers.items() if one.is_meta or not patching.has_changed(one)}
            chosen = in_nf4 or (readers.keys() - unused if recipe.model.quantize else set())
            self.quantized = quantize_layers(self.model, dtype, readers, chosen, lambda: self.device) if chosen else {}
            """The true shapes of the weights that are held in four bits."""
            if chosen and recipe.model.quantize_experts:
                self.quantized |= quantize_experts(self.model, dtype, readers, chosen, lambda: self.device)
            if self.adapter is not None:
                self.adapter.settle_dora(readers)
            self._readers = self._by_name(readers)
            freeze(self.model, recipe.model.freeze)
            looked_up = _looked_up(self.model)
            self.pretrained: dict[str, CompanionWeights] = {}
            """The companions that have weights of their own, by name."""
            for name, companion in companions.items():
                if isinstance(companion, Pretrained):
                    self.pretrained[name] = CompanionWeights(companion, task)
                    frozen.attach(self.model, name, self.pretrained[name].model)
                elif self.adapter is None:
                    frozen.attach(self.model, name, self._twin(task))
        materialize(self.model, lambda _, old: nn.Parameter(old.to("meta", torch.float32), old.requires_grad))
        self.shapes: dict[str, Shape] = {name: tuple(p.shape) for name, p in self.model.named_parameters()}
        self.trained = [name for name, p in self.model.named_parameters() if p.requires_grad]
        self.held_weights = sum(map(math.prod, self.shapes.values()))
        """The number of elements that an engine holds. One quantised element packs several weights."""
        sizes = {name: math.prod(shape) for name, shape in (self.shapes | self.quantized).items()}
        self.weights = sum(sizes.values())
        self.own_weights = sum(size for name, size in sizes.items() if not frozen.is_companion(name))
        self.trained_weights = sum(math.prod(self.shapes[name]) for name in self.trained)
        self._count_flops(looked_up, idle_weights)
        stored = self.model.state_dict().keys()
        self._buffers = {
            name: (self.model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in self.model.named_buffers()
            if name in stored
        }
        shapes = self.shapes | {name: tuple(buffer.shape) for name, buffer in self.buffers().items()}
        self.saved_shapes = {name: shapes[name] for name in self._saved(shapes)}
        """The tensors that a checkpoint holds. All others are read from the starting weights at every launch."""
        self.saved_weights = sum(map(math.prod, self.saved_shapes.values()))
        self._start = self._identify_base(bool(references)) if leans_on_start else None
        if not continued:
            self._identify_companions()  # so that weights which cannot be read are refused before the launch

    @property
    def base(self) -> dict[str, Any] | None:
        """Identifies the frozen weights that checkpoints leave out, so that a later launch can verify them."""
        return (self._start or {}) | {"companions": self._identify_companions()} if self.pretrained else self._start

    @property
    def unused_tensors(self) -> list[str]:
        """The tensors in the starting weights for which the model has no place. Under LoRA, the base keeps those."""
        return sorted(self._published.unused) if self._published and self.adapter is None else []

    @property
    def fresh_heads(self) -> list[str]:
        """The parameters of the task's heads that neither the starting weights nor a starting adapter holds."""
        start = self.adapter.start if self.adapter else None
        lacking = [name for name in self._heads if self._published and self._published.lacks(name)]
        return [name for name in lacking if start is None or name not in start.tensors]

    def _identify_companions(self) -> dict[str, Any]:
        return {name: one.identity for name, one in self.pretrained.items()}

    def _twin(self, task: Task) -> nn.Module:
        """Builds the model again as a reference, since a copy of a patched model may still call the original."""
        with parameters_on_meta():
            twin = task.model()
        self._hook.trainer_model_built(model=twin, recipe=self._recipe)
        return twin

    def _first_readers(self, constructed: dict[nn.Parameter, torch.Tensor], task: Task) -> Readers:
        section, parameters = self._recipe.model, dict(self.model.named_parameters())
        if section.path is None:
            fresh = self._fresh(constructed)
            drawn: Readers = {p: partial(fresh.read, name) for name, p in parameters.items() if p.is_meta}
            self._drawing = set(drawn.values())
            return drawn
        self._heads = heads = [name for name in parameters if name.rpartition(".")[0] in task.heads]
        added = []
        tokens = section.add_tokens if section.lora else [*section.add_tokens, *section.special_tokens.values()]
        if tokens and task.tokenizer:
            added = [int(ids[-1]) for ids in task.tokenizer.encode_batch(tokens)]
        may_grow = bool(tokens or (section.lora and section.lora.adapter))
        self._published = published = PretrainedWeights(self.model, section, heads, may_grow, added)
        tensors = reversed(self.model.state_dict(keep_vars=True).items())  # so that a tied weight's first name wins
        readers: Readers = {tensor: partial(published.read, name) for name, tensor in tensors if published.has(name)}
        if heads:
            fresh = self._fresh(constructed)

            def read_head(name: str, region: Region) -> torch.Tensor:
                return fresh.read(name, region) if published.lacks(name) else published.read(name, region)

            readers |= {parameters[name]: partial(read_head, name) for name in heads}
        return readers

    def _fresh(self, constructed: dict[nn.Parameter, torch.Tensor]) -> FreshWeights:
        def adjust(name: str, **more: Any) -> None:
            if self._hook.trainer_initialize(name=name, recipe=self._recipe, **more):
                message = f"trainer_initialize returns something for {name}; change `values` in place, and return None"
                raise UserError(Problem(message, "plugins"))

        return FreshWeights(self.model, constructed, self._recipe.seed, adjust)

    def _by_name(self, readers: Readers) -> dict[str, Callable[[Region], torch.Tensor]]:
        """Returns the readers by tensor name. Tensors are matched by identity, since a patch may rename them."""
        named, added = {}, None
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor in readers:
                named[name] = readers[tensor]
            elif not tensor.is_meta:
                named[name] = partial(cut, tensor.detach())
            elif not frozen.is_companion(name):
                added = added or self._fresh({})
                named[name] = partial(added.read, name)
        return named

    def _saved(self, names: Iterable[str]) -> list[str]:
        own = [name for name in names if not frozen.is_companion(name)]
        if self.adapter is None:
            return own
        modules, trained = tuple(f"{module}." for module in self.adapter.modules), set(self.trained)
        return [name for name in own if name in trained or name.startswith(modules)]

    def _identify_base(self, with_reference: bool) -> dict[str, Any]:
        if self._published is not None:
            digest = self._published.digest()
        else:
            name, shape = next(iter(self.shapes.items()))
            digest = digest_of(self.read(name, WEIGHT, Flat(0, min(256, math.prod(shape)))).tolist())
        start = self.adapter.start if self.adapter and with_reference else None
        every = list(self.model.named_parameters(remove_duplicate=False))
        first = {parameter: name for name, parameter in reversed(every)}
        return {
            "path": self._recipe.model.path,
            "weights": digest,
            "adapter": start.digest() if start else None,
            "reference": with_reference,
            "quantized": [name.replace(".base_layer", "") for name in self.quantized],
            "tied": {name: first[p] for name, p in every if name != first[p] and first[p] in self.saved_shapes},
        }

    def _count_flops(self, looked_up: int, idle_weights: int) -> None:
        active = self.own_weights - looked_up - idle_weights
        trained = min(max(self.trained_weights - looked_up, 0), active)
        self._weight_flops, self._attention_flops = 4 * active + 2 * trained, 6 * _attention(self.model)
        for other in frozen.companions_of(self.model).values():  # forward alone
            weights = sum(parameter.numel() for parameter in other.parameters())
            self._weight_flops += 2 * (weights - idle_expert_weights(other) - _looked_up(other))
            self._attention_flops += 2 * _attention(other)

    def flops_per_token(self, seq_len: int | None = None) -> float:
        """Returns the FLOPs of both passes with causal attention, without counting recomputed activations."""
        return float(self._weight_flops + self._attention_flops * (seq_len or self._recipe.data.seq_len))

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that are saved with the weights, as they are now."""
        return {name: getattr(module, key) for name, (module, key) in self._buffers.items()}

    def read(self, name: str, kind: str, region: Region) -> torch.Tensor:
        owner, name = frozen.split_name(name)
        return self.pretrained[owner].read(name, region) if owner in self.pretrained else self._readers[name](region)

    def drawn_shapes(self) -> dict[str, Shape]:
        """Returns the weights that the model's initialiser draws. To read any part of one is to draw all of it."""
        own = ((name, *frozen.split_name(name)) for name in self.shapes)
        return {
            name: self.shapes[name]
            for name, owner, inner in own
            if owner not in self.pretrained and self._readers.get(inner) in self._drawing
        }

    def optimizer_state(self, name: str) -> StateLayout:
        return {}

    def release(self) -> None:
        if self._published is not None:
            self._published.release()
        for companion in self.pretrained.values():
            companion.release()


def _looked_up(model: nn.Module) -> int:
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return 0  # the same matrix is also the output layer
    return sum(one.num_embeddings * one.embedding_dim for one in model.modules() if isinstance(one, nn.Embedding))


def _attention(model: nn.Module) -> int:
    config = getattr(model, "config", None)
    text = config.get_text_config() if config is not None and has_towers(config) else config
    return int(getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0))
