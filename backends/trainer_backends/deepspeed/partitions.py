"""Where ZeRO keeps each parameter, so that a rank moves only its own slices in and out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from trainer_core import api


class FlatGroups:
    """Stages 1 and 2: each group is one flat buffer, sharded across the ranks. Frozen weights are not sharded."""

    def __init__(self, model: nn.Module, spec: api.Spec, zero: Any) -> None:
        self._zero, self._parameters = zero, dict(model.named_parameters())
        group_of = {name: number for number, group in enumerate(spec.groups) for name in group.names}
        self.shards = []
        for name, parameter in model.named_parameters():
            if name not in group_of:
                self.shards.append(api.Shard.whole(name, parameter))
                continue
            region, offset = api.Flat(0, 0), 0
            if (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                part, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
                region = api.Flat(part.start, part.start + part.numel)
            owner = zero.single_partition_of_fp32_groups[group_of[name]]
            self.shards.append(api.Shard(name, tuple(parameter.shape), region, owner, offset))

    def load(self, source: api.Source) -> None:
        api.load_shards(self.shards, self._zero.optimizer, source)
        self._zero.update_lp_params()

    def state(self) -> Iterator[api.Slice]:
        return api.shard_state(self.shards, self._zero.optimizer)

    def gradients(self) -> Iterator[api.Slice]:
        for shard in self.shards:
            parameter: Any = self._parameters[shard.name]
            if parameter.requires_grad and (mapping := parameter._hp_mapping) is not None:
                fragment = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
                yield api.Slice(shard.name, shard.shape, shard.region, fragment)


class CutParameters:
    """Stage 3: each parameter is sharded across the ranks, and the parts are joined into sub-groups."""

    def __init__(self, model: nn.Module, zero: Any, rank: int) -> None:
        self._zero, self._parameters = zero, dict(model.named_parameters())
        self._frozen: list[api.Shard] = []
        self._sub_groups: list[list[api.Shard]] = [[] for _ in zero.fp32_partitioned_groups_flat]
        parameter: Any
        for name, parameter in model.named_parameters():
            size, whole = parameter.partition_numel(), parameter.ds_numel
            region, shape = api.Flat(min(rank * size, whole), min((rank + 1) * size, whole)), tuple(parameter.ds_shape)
            if parameter.requires_grad:
                number, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
                owner = zero.fp32_partitioned_groups_flat[number]
                self._sub_groups[number].append(api.Shard(name, shape, region, owner, offset))
            else:
                self._frozen.append(api.Shard(name, shape, region, parameter.ds_tensor, 0))
        self.shards = [shard for shards in self._sub_groups for shard in shards]
        """This rank's shards of the trainable parameters."""

    def load(self, source: api.Source) -> None:
        zero = self._zero
        zero._partition_all_parameters()
        api.load_shards(self._frozen, zero.optimizer, source)
        for number, shards in enumerate(self._sub_groups):
            if on_disk := zero._swappable_optimizer_subgroup(number):
                zero._optimizer_states_and_gradient_swap_in(number)
            api.load_shards(shards, zero.optimizer, source)
            zero._reassign_or_swap_out_partitioned_parameters(number)
            if on_disk:
                zero._optimizer_states_and_gradient_swap_out(number)

    def state(self) -> Iterator[api.Slice]:
        zero = self._zero
        yield from api.shard_state(self._frozen, zero.optimizer)
        for number, shards in enumerate(self._sub_groups):
            if not zero._swappable_optimizer_subgroup(number):
                yield from api.shard_state(shards, zero.optimizer)
                continue
            zero._optimizer_states_and_gradient_swap_in(number)
            yield from (replace(part, tensor=part.tensor.clone()) for part in api.shard_state(shards, zero.optimizer))
            zero._release_swap_buffers(number)

    def gradients(self) -> Iterator[api.Slice]:
        for shard in self.shards:
            padded, _ = self._zero._get_fp32_grad_state_partition(
                self._parameters[shard.name], release_swap_buffers=True
            )
            yield api.Slice(shard.name, shard.shape, shard.region, padded.flatten()[: shard.region.numel])
