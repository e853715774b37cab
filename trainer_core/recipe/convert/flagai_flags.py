"""FlagAI's flags and their defaults. Sizes are per rank, and intervals count micro-batches."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from trainer_core.recipe.values import Beta, Count, CountOrZero, NonNegative, Positive, Text


def as_list(value: Any) -> Any:
    """On FlagAI's command line a list is `[a, b]`."""
    if not isinstance(value, str):
        return value
    return [item.strip(" '\"") for item in value.strip().strip("[]").split(",") if item.strip()]


OptionalText = Annotated[Text | None, BeforeValidator(lambda value: None if value in ("None", "") else value)]


class Flags(BaseModel):
    # Scripts add flags of their own.
    model_config = ConfigDict(extra="allow", protected_namespaces=(), coerce_numbers_to_str=True, defer_build=True)

    env_type: Literal["pytorch", "pytorchDDP", "deepspeed", "deepspeed+mpu", "bmtrain"] = "pytorch"
    experiment_name: Text = "test_experiment"
    model_name: Text = "test_model"
    pre_load_dir: OptionalText = None
    yaml_config: OptionalText = None

    epochs: Count = 1
    batch_size: Count = 1
    gradient_accumulation_steps: Count = 1
    seed: CountOrZero = 1234
    shuffle_dataset: bool = True
    skip_iters: CountOrZero = 0

    lr: Positive = 1e-5
    weight_decay: NonNegative = 1e-5
    eps: Positive = 1e-8
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    clip_grad: NonNegative = 1.0
    warm_up: Beta = 0.1
    warm_up_iters: CountOrZero = 0
    warmup_start_lr: NonNegative = 0.0
    bmt_lr_decay_style: Literal["cosine", "linear"] = "cosine"

    fp16: bool = False
    already_fp16: bool = False
    bmt_loss_scale: Positive = 1024.0
    bmt_loss_scale_steps: Count = 1024
    bmt_cpu_offload: bool = True
    checkpoint_activations: bool = False
    pytorch_device: Annotated[str, BeforeValidator(str)] = "cpu"

    log_interval: Count = 100
    eval_interval: CountOrZero = 1000
    save_interval: CountOrZero = 1000
    save_dir: OptionalText = None
    load_dir: OptionalText = None
    load_type: Literal["latest", "best"] = "latest"
    save_optim: bool = False
    save_rng: bool = False
    load_optim: bool = False
    load_rng: bool = False
    resume_dataset: bool = False
    bmt_pre_load: bool = False
    bmt_async_load: bool = False

    tensorboard: bool = False
    tensorboard_dir: OptionalText = "tensorboard_summary"
    wandb: bool = False
    wandb_dir: OptionalText = None
    wandb_key: OptionalText = None

    num_nodes: Count = 1
    num_gpus: Count = 1
    master_ip: Text = "localhost"
    master_port: Count = 17750
    hostfile: OptionalText = "./hostfile"
    training_script: Text = "train.py"
    not_call_launch: bool = False
    local_rank: int = 0

    deepspeed_config: OptionalText = "./deepspeed.json"
    deepspeed_activation_checkpointing: bool = False
    num_checkpoints: Count = 1
    model_parallel_size: Count = 1

    lora: bool = False
    lora_r: Count = 8
    lora_alpha: Positive = 16
    lora_dropout: Beta = 0.05
    lora_target_modules: Annotated[list[str], BeforeValidator(as_list)] = ["wq", "wv"]

    enable_sft_dataset_dir: OptionalText = None
    enable_sft_dataset_file: OptionalText = None
    enable_sft_dataset_val_file: OptionalText = None
    enable_sft_dataset: bool = False
    enable_sft_dataset_text: bool = False
    enable_sft_dataset_jsonl: bool = False
    enable_sft_conversations_dataset: bool = False
    enable_sft_conversations_dataset_v2: bool = False
    enable_sft_conversations_dataset_v3: bool = False
    enable_weighted_dataset_v2: bool = False
    enable_flash_attn_models: bool = False
    IGNORE_INDEX: int = -100

    @property
    def reads_deepspeed_config(self) -> bool:
        """Whether FlagAI itself would read the file in `deepspeed_config`."""
        return self.env_type in ("deepspeed", "deepspeed+mpu")
