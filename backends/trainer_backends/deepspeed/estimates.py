"""What each ZeRO stage costs a device in memory, for `trainer plan`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer_backends.deepspeed import config
from trainer_core import api

if TYPE_CHECKING:
    from trainer_backends.deepspeed import DeepSpeedOptions


def memory(options: DeepSpeedOptions, size: api.ModelSize, layout: api.Layout) -> api.Memory:
    total, trained = size.trained + size.frozen, size.trained / layout.ranks
    tuning = config.zero_tuning(options, total, layout.ranks, layout.device)
    # A bucket is allocated whole, however few gradients there are, and what it holds is copied to be sent.
    bucket = float(tuning["reduce_bucket_size"])
    sent = min(bucket, size.trained)
    copies = 8 * size.largest_tensor  # of one whole gradient, while it is cast and its norm is taken
    updated_here = trained if not options.offload or layout.device == "cpu" else 0
    held = size.itemsize * total / (layout.ranks if options.zero_stage == 3 else 1)
    held += 4 * updated_here * (1 + size.state_per_weight)
    if options.zero_stage == 1:
        gradients, update = 4 * size.trained, 4 * max(sent, trained) + copies
        if size.accumulates:  # the bucket stays from the first backward pass to the end of the update
            held += gradients + 4 * bucket
            return api.Memory(held, held, update_buffers=update)
        return api.Memory(held, held + gradients, block_buffers=4 * bucket, update_buffers=4 * bucket + update)
    if options.zero_stage == 2:
        held += 4 * trained
        buckets = size.itemsize * (bucket * (2 if tuning["overlap_comm"] else 1) + sent)
        return api.Memory(held, held, block_buffers=buckets + copies)
    held += 4 * updated_here + size.itemsize * bucket
    if layout.ranks > 1:
        prefetched = min(float(tuning["stage3_prefetch_bucket_size"]), float(tuning["stage3_max_live_parameters"]))
        reused = float(tuning["stage3_max_reuse_distance"]) / 2  # the distance counts the way forward and back
        held += size.itemsize * min(total, size.outside_blocks + max(prefetched, reused, size.largest_block))
    return api.Memory(held, held, block_buffers=4 * sent + copies, update_buffers=4 * updated_here)
