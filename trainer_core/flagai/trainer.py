"""FlagAI's `EnvTrainer`: launches its script, then passes the script's objects to the training loop."""

import argparse
import os
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_core.errors import Problem, UserError
from trainer_core.flagai import args, ranks
from trainer_core.flagai.launching import launch_script
from trainer_core.flagai.loading import apply_load_dir, turn_to_load
from trainer_core.flagai.order import choose_order
from trainer_core.jobs import trainer
from trainer_core.jobs.objects.joining import check_dataset, join
from trainer_core.jobs.objects.parts import Parts
from trainer_core.launch.topology import find_topology
from trainer_core.parallel.world import from_every_rank
from trainer_core.plugins.hooks import hookimpl
from trainer_core.plugins.observer import Result
from trainer_core.recipe.convert.flagai_flags import Flags
from trainer_core.recipe.convert.flagai_training import is_changed, training_keys
from trainer_core.run.run_folder import RunFolder


class EnvTrainer:
    @ranks.plain_errors()
    def __init__(self, env_args: argparse.Namespace) -> None:
        self._flags = flags = args.checked_flags(env_args)
        if flags.model_parallel_size > 1:
            fix = "set it to 1, or use a recipe with backends.pytorch.tensor_parallel"
            raise UserError(Problem(f"FlagAI's model parallelism is not supported; {fix}", "model_parallel_size"))
        if flags.wandb and flags.wandb_key:
            os.environ["WANDB_API_KEY"] = flags.wandb_key
        self.rank, self.world_size = _rank_and_size()
        was_launched = flags.not_call_launch or self.world_size > 1
        env_args.not_call_launch = self._is_a_rank = is_a_rank = was_launched or flags.env_type == "pytorch"
        if not is_a_rank:
            launch_script(flags)
        os.environ.setdefault("LOCAL_RANK", "0")
        env_args.local_rank = self.local_rank = int(os.environ["LOCAL_RANK"])
        self.model: nn.Module | None = None
        if (bmtrain := sys.modules.get("bmtrain")) is not None:  # it starts with training, and scripts ask earlier
            bmtrain.config.update(rank=self.rank, world_size=self.world_size, local_rank=self.local_rank)
        # Ranks take turns through a lock, which replaces the script's own sleep.
        env_args.bmt_async_load = False
        self._turn = turn_to_load(self.local_rank) if flags.bmt_async_load and is_a_rank else ExitStack()
        random.seed(flags.seed)
        np.random.seed(flags.seed)
        torch.manual_seed(flags.seed)

    def __getattr__(self, name: str) -> Any:
        if name not in Flags.model_fields:
            raise AttributeError(f"FlagAI's EnvTrainer.{name} is not supported; see docs/guides/flagai.md")
        return getattr(self._flags, name)

    def pre_train(self, model: nn.Module, find_unused_parameters: bool = True) -> None:
        """Set the model to train. `find_unused_parameters` is ignored, because unused parameters are always allowed."""
        self._end_if_launcher()
        self.model = model
        self._turn.close()

    @ranks.plain_errors()
    def do_train(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        lr_scheduler: Any = None,
        train_dataset: Any = None,
        valid_dataset: Any = None,
        metric_methods: Sequence[tuple[str, Callable[..., Any]]] | None = (),
        collate_fn: Callable[[list[Any]], Any] | None = None,
        find_unused_parameters: bool = True,
        rank_split: bool = False,
        tokenizer: Any = None,
    ) -> Result:
        self._end_if_launcher()
        flags, model = self._flags, self._checked_model()
        if lr_scheduler is not None:
            raise UserError("lr_scheduler is not supported; leave it out, and set warm_up and bmt_lr_decay_style")
        check_dataset(train_dataset, "train_dataset")
        draft = training_keys(flags, self.world_size)
        values, notes = draft.values, draft.dropped | args.unused_flags(flags, self.world_size)
        run = RunFolder(Path(values.setdefault("run_dir", f"runs/{flags.experiment_name}")))
        if flags.env_type == "pytorch" and ranks.stop_flag is None:
            values["device"] = "cuda" if flags.pytorch_device.startswith("cuda") else "cpu"
        if valid_dataset is not None:
            check_dataset(valid_dataset, "valid_dataset")
            if len(set(from_every_rank(len(valid_dataset)))) > 1:
                raise UserError(
                    "the ranks' valid_datasets differ; give every rank the full dataset, even with rank_split"
                )
            values["eval"]["max_samples"], values["checkpoint"]["keep_best"] = len(valid_dataset), True
        elif metric_methods:
            notes["metric_methods"] = "there is no valid_dataset"
        if optimizer is not None:
            values["optimizer"] = {"clip_norm": flags.clip_grad}
            own = ("lr", "weight_decay", "eps", "adam_beta1", "adam_beta2")
            notes |= {name: "the script's optimizer sets it" for name in own if is_changed(flags, name)}
        order, about_order = choose_order(flags, self.world_size, len(train_dataset), rank_split, run)
        values["tasks"] = {"python": {"order": about_order}}
        parts = Parts(
            model=model,
            train_data=train_dataset,
            valid_data=valid_dataset,
            collate=collate_fn,
            optimizer=_as_torch_optimizer(optimizer),
            metrics={} if valid_dataset is None else dict(metric_methods or ()),
            order=order,
            ranks_differ=rank_split,
            tokenizer=tokenizer,
            side_keys=("uid", "meta", "mode"),
            takes_any_loss=True,
        )
        start_from = apply_load_dir(flags, model, run)
        recipe, live = join(values, parts)
        for name, why in notes.items() if self.rank == 0 else ():
            print(f"note: {name} is not used: {why}", flush=True)
        nproc = 1 if self.world_size == 1 else None
        result = trainer.EnvTrainer(recipe, nproc=nproc, plugins=[live, _Relay()]).fit(start_from=start_from)
        if signal := result.signal or (ranks.stop_flag and not result.finished and ranks.stop_flag.signal):
            raise SystemExit(128 + signal)
        live.hand_back(result)
        return result

    def _end_if_launcher(self) -> None:
        if not self._is_a_rank:
            raise SystemExit(0)  # the ranks have run this script to its end

    def _checked_model(self) -> nn.Module:
        if self.model is None:
            raise UserError("do_train has no model; call pre_train(model) first")
        if self._flags.lora and all(parameter.requires_grad for parameter in self.model.parameters()):
            fix = "wrap the model with peft before pre_train, or make a recipe with `trainer convert`"
            raise UserError(Problem(f"is set, but no weight is frozen, so every weight would train; {fix}", "lora"))
        return self.model


class _Relay:
    @hookimpl
    def trainer_should_stop(self) -> bool:
        return bool(ranks.stop_flag and ranks.stop_flag.signal)


def _rank_and_size() -> tuple[int, int]:
    given = find_topology(None, 1, 0, None, 0).given_rank
    return (0, 1) if given is None else (int(given["RANK"]), int(given["WORLD_SIZE"]))


def _as_torch_optimizer(optimizer: Any) -> Any:
    """Convert BMTrain's Adam, which works only on BMTrain's blocks, to torch's AdamW with the same settings."""
    kind = type(optimizer)
    if not (kind.__module__.startswith("bmtrain.") and kind.__name__.startswith("Adam")):
        return optimizer
    kept = ("params", "lr", "betas", "eps", "weight_decay")
    return torch.optim.AdamW([{key: group[key] for key in kept} for group in optimizer.param_groups])
