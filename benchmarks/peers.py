"""The contenders of benchmarks/speed.py. Each reads a recipe, and logs its steps as a run of ours does."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

ON_GPU = torch.cuda.is_available()


def build_model(recipe: dict[str, Any]) -> Any:
    if path := recipe["model"].get("path"):
        return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).train()
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**recipe["model"]["config"]))


def log_step(recipe: dict[str, Any], tokens: float) -> None:
    if os.environ.get("RANK", "0") == "0":
        (folder := Path(recipe["run_dir"])).mkdir(exist_ok=True)
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"tokens": tokens}) + "\n")


def trainer_settings(recipe: dict[str, Any], tuned: bool) -> dict[str, Any]:
    train = recipe["train"]
    settings = {"output_dir": recipe["run_dir"], "max_steps": train["steps"], "logging_steps": 1, "report_to": []}
    settings |= {"per_device_train_batch_size": train["micro_batch"], "bf16": train["precision"] == "bf16"}
    settings |= {"gradient_accumulation_steps": train["global_batch"] // train["micro_batch"]}
    return settings | {"use_cpu": not ON_GPU} | ({"optim": "adamw_torch_fused", "torch_compile": True} if tuned else {})


def logging_callback(recipe: dict[str, Any]) -> Any:
    from transformers import TrainerCallback

    class Log(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
            full_rows = state.global_step * recipe["train"]["global_batch"] * recipe["data"]["seq_len"]
            log_step(recipe, logs.get("num_tokens", full_rows))

    return Log()


def trainer(recipe: dict[str, Any], kind: str) -> None:
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 256, (512, recipe["data"]["seq_len"]))]
    settings = TrainingArguments(**trainer_settings(recipe, kind == "tuned"))
    Trainer(build_model(recipe), settings, train_dataset=rows, callbacks=[logging_callback(recipe)]).train()


def trl(recipe: dict[str, Any], kind: str) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    lines = map(json.loads, Path(recipe["data"]["train"]).read_text().splitlines())
    rows = Dataset.from_list([{"prompt": row["question"], "completion": row["answer"]} for row in lines])
    settings = trainer_settings(recipe, kind == "tuned") | {"max_length": recipe["data"]["seq_len"]}
    settings |= {"packing": True, "gradient_checkpointing": False} if kind else {"per_device_train_batch_size": 8}
    SFTTrainer(
        build_model(recipe), SFTConfig(**settings), train_dataset=rows, callbacks=[logging_callback(recipe)]
    ).train()


def trl_grpo(recipe: dict[str, Any], kind: str) -> None:
    """With its defaults; or tuned, with micro-batches of 4 and no recomputing. A step is one batch of generation."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.rewards import checksum

    lines = map(json.loads, Path(recipe["data"]["train"]).read_text().splitlines())
    prompts = (row.get("prompt") or [{"role": "user", "content": row["question"]}] for row in lines)
    rows = Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    options, at_once = recipe["tasks"]["grpo"], 4 if kind else 8
    answers = recipe["train"]["global_batch"] * options["group"]
    settings = trainer_settings(recipe, tuned=False) | {"gradient_checkpointing": not kind}
    settings |= {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": answers // at_once}
    settings |= {"num_generations": options["group"], "max_completion_length": options["max_new_tokens"]}

    class Log(TrainerCallback):
        written = 0.0

        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
            self.written += logs["completions/mean_length"] * answers
            log_step(recipe, self.written)

    GRPOTrainer(build_model(recipe), checksum, GRPOConfig(**settings), rows, callbacks=[Log()]).train()


def trl_dpo(recipe: dict[str, Any], kind: str) -> None:
    """With no recomputing, and the reference model's pass in each step, as in a run of ours."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    rows = Dataset.from_list(list(map(json.loads, Path(recipe["data"]["train"]).read_text().splitlines())))
    settings = trainer_settings(recipe, tuned=False) | {"gradient_checkpointing": False, "optim": "adamw_torch_fused"}
    config, models = DPOConfig(**settings, max_length=recipe["data"]["seq_len"]), map(build_model, [recipe] * 2)
    DPOTrainer(*models, config, train_dataset=rows, callbacks=[logging_callback(recipe)]).train()


def bare_loop(recipe: dict[str, Any]) -> None:
    """In fp32, under torchrun."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    step = {"pytorch": ddp, "bmtrain": bmtrain, "deepspeed": deepspeed}[recipe["env"]](build_model(recipe).to(device))
    rows, length = recipe["train"]["global_batch"], recipe["data"]["seq_len"]
    for number in range(1, recipe["train"]["steps"]):
        ids = torch.randint(0, 256, (rows // dist.get_world_size(), length), device=device)
        step({"input_ids": ids, "labels": ids, "use_cache": False}).item()
        log_step(recipe, number * rows * length)


def ddp(model: Any) -> Any:
    model, optimizer = (
        torch.nn.parallel.DistributedDataParallel(model),
        torch.optim.AdamW(model.parameters(), fused=True),
    )

    def step(batch: dict[str, Any]) -> torch.Tensor:
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def bmtrain(model: Any) -> Any:
    from trainer_backends.bmtrain import replace_llama_attn_with_bmt
    from trainer_backends.bmtrain.library import bmt

    bmt.init_distributed()
    replace_llama_attn_with_bmt()
    for module in model.modules():
        module._parameters = {
            key: p if p is None else bmt.DistributedParameter(p.data) for key, p in module._parameters.items()
        }
    decoder = model.model
    decoder.layers = torch.nn.ModuleList(bmt.Block(layer, use_checkpoint=False) for layer in decoder.layers)
    rest = bmt.Block(torch.nn.ModuleList([decoder.embed_tokens, decoder.norm, model.lm_head]))
    flat = [storage for block in (*decoder.layers, rest) for storage in block._storage_params.values()]
    manager = bmt.optim.OptimManager()
    manager.add_optimizer(optimizer := torch.optim.AdamW(flat, fused=True))

    def step(batch: dict[str, Any]) -> torch.Tensor:
        (context := bmt.zero_context.ZeroContext(rest)).enter(requires_grad=True)
        manager.backward(loss := model(**batch).loss)
        context.exit(backward=True)
        manager.clip_grad_norm(optimizer.param_groups, 1.0)
        manager.step()
        manager.zero_grad()
        return loss

    return step


def deepspeed(model: Any) -> Any:
    if not ON_GPU:
        import trainer_backends.deepspeed.on_cpu  # noqa: F401
    import deepspeed

    zero = {"stage": 2, "reduce_bucket_size": model.num_parameters()}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": zero}
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), fused=True), config=config
    )[0]

    def step(batch: dict[str, Any]) -> torch.Tensor:
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        return loss

    return step


if __name__ == "__main__":
    (name, _, kind), keys = sys.argv[1].partition(" "), yaml.safe_load(Path(sys.argv[2]).read_text())
    peers = {"Trainer": trainer, "TRL": trl, "GRPO": trl_grpo, "DPO": trl_dpo}
    bare_loop(keys) if name == "bare" else peers[name](keys, kind)
