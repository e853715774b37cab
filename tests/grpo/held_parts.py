"""A plugin that writes down how many of the reward model's weights each rank holds."""

from pathlib import Path

from trainer_core import api
from trainer_core.tasks.grpo.task import Grpo


class Counting(Grpo):
    def sample(self, batches, turn):
        import torch.distributed

        held = sum(part.tensor.numel() for part in turn.weights() if "reward_0" in part.name)
        Path(f"{self.recipe.run_dir}-held-{torch.distributed.get_rank()}").write_text(str(held))
        return super().sample(batches, turn)


@api.hookimpl
def trainer_register_tasks():
    return {"counting": Counting}
