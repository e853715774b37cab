"""What a mesh costs each device in memory and in traffic, for `trainer plan`."""

from trainer_core import api


def memory(size: api.ModelSize, mesh: api.Mesh, is_sharded: bool) -> api.Memory:
    ways, total = mesh.tensor, size.trained + size.frozen
    experts = size.experts
    dense = (size.outside_blocks + (total - size.outside_blocks - experts) / ways) * ways / mesh.span
    share = (dense + experts * (1 if mesh.expert > 1 else ways) / mesh.span) / total
    held = share * (4 * size.trained * (1 + size.state_per_weight) + size.itemsize * size.frozen)
    gradients = share * 4 * size.trained
    if is_sharded:
        of_experts = experts / (total - size.outside_blocks or 1)
        block = size.largest_block * ((1 - of_experts) / ways + of_experts / mesh.expert)
        gathered = size.itemsize * (size.outside_blocks + 2 * block)
        reducing = (size.itemsize + 8) * max(size.outside_blocks, block) * size.trained / total
        return api.Memory(held + gathered + gradients * size.accumulates, held + gathered + gradients + reducing)
    casts = share * size.itemsize * size.trained if size.itemsize < 4 else 0
    return api.Memory(held + casts + gradients * (size.accumulates or mesh.ranks > ways), held + gradients)


def traffic(size: api.ModelSize, work: api.StepSize, mesh: api.Mesh, per_node: int) -> api.Traffic:
    total, ring, all_to_all = size.trained + size.frozen, api.Traffic.ring, api.Traffic.all_to_all
    experts = size.experts
    trained_experts = min(experts, size.trained) if size.trained > size.frozen else 0
    in_blocks, trains = total - size.outside_blocks - experts, (size.trained - trained_experts) / (total - experts)

    def of_weights(count: float, gathers: int, trained: float, inner: int) -> api.Traffic:
        shards = mesh.span // inner
        each_pass = ring(count * size.itemsize * gathers + 4 * trained, shards, per_node, inner)
        return each_pass * work.micro_batches + ring(8 * trained / shards, mesh.ranks // mesh.span, per_node, mesh.span)

    inner = mesh.expert if mesh.expert > 1 else mesh.tensor
    # FSDP keeps the weights outside the blocks from the forward pass to the backward one.
    found = of_weights(size.outside_blocks, 1, size.outside_blocks * trains, mesh.tensor)
    found += of_weights(in_blocks / mesh.tensor, 2, in_blocks * trains / mesh.tensor, mesh.tensor)
    found += of_weights(experts / mesh.expert, 2, trained_experts / mesh.expert, inner)
    states = work.tokens / mesh.context * work.width * size.itemsize
    # In each layer and pass: two all-reduces, the exchanges of queries, keys, values and outputs, and two of tokens.
    layer = ring(states, mesh.tensor, per_node) * 4
    layer += all_to_all(states / mesh.tensor, mesh.context, per_node, mesh.tensor) * 4
    routed = all_to_all(states / mesh.tensor, mesh.expert, per_node) * 2
    return found + (layer * work.layers + routed * work.expert_choices) * (2 + work.recomputed) * work.micro_batches
