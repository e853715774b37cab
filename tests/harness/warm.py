"""Imported by the process from which ranks are forked, so that what every rank would do first is done once."""

import pkgutil
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

MODULES = (
    "torchmetrics",
    "peft",
    "torch.distributed.fsdp",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.event_file_writer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
    "trainer_backends.deepspeed.on_cpu",
    "trainer_backends.deepspeed.engine",
    "trainer_backends.bmtrain.engine",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
)
PACKAGES = ("trainer_backends.pytorch", "trainer_core.tasks", "trainer_core.data", "trainer_core.observers")

# transformers compiles a thousand patterns when it loads its first model, which is a third of a short rank's time.
get_checkpoint_conversion_mapping("llama")

for name in MODULES:
    import_module(name)
for name in PACKAGES:
    for module in pkgutil.walk_packages(import_module(name).__path__, f"{name}."):
        import_module(module.name)
