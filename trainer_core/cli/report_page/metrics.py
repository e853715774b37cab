"""The heading, title, unit and explanation under which the report shows each field of the records."""

from dataclasses import dataclass

LOSSES = "Losses"
EVALUATION = "Evaluation and benchmarks"
TASK = "Rewards and task metrics"
OTHER = "Other metrics"
OPTIMISATION = "Optimisation"
SPEED = "Speed and memory"
LAYERS = "Layers"
GROUPS = (LOSSES, EVALUATION, TASK, OTHER, OPTIMISATION, SPEED, LAYERS)
FOLDED_GROUPS = (SPEED, LAYERS)

NOT_CHARTED = {"step", "tokens", "label_tokens", "epoch", "epoch_loss", "perplexity"}
"""These are counters, or follow from the loss."""


@dataclass(frozen=True)
class Metric:
    group: str
    title: str
    about: str = ""
    unit: str = ""
    scale: float = 1
    """Converts the recorded value to `unit`."""
    from_zero: bool = False
    """Whether the vertical axis always includes zero."""
    is_score: bool = False
    """Whether its validation values are also listed at the top of the page."""


# Charts appear in this order. `NAME/` stands for all fields such as `NAME/0` and `NAME/1`.
KNOWN = {
    "z_loss": Metric(LOSSES, "Z-loss", "An auxiliary loss that keeps the logits small, times its weight."),
    "balance_loss": Metric(
        LOSSES, "Load-balancing loss", "An auxiliary loss that spreads tokens over the experts, times its weight."
    ),
    "distill_loss": Metric(LOSSES, "Distillation loss", "The mix of next-token loss and KL divergence that trains."),
    "exact_match": Metric(
        EVALUATION,
        "Exact match",
        "The fraction of generated answers that match the expected answer.",
        from_zero=True,
        is_score=True,
    ),
    "score": Metric(
        EVALUATION,
        "Answer score",
        "The mean score that your function gave to the generated answers.",
        from_zero=True,
        is_score=True,
    ),
    "reward": Metric(TASK, "Reward", "The mean total reward of the sampled answers. Higher is better.", is_score=True),
    "reward/": Metric(TASK, "Reward by function", "The mean of each reward function, before its weight is applied."),
    "reward_std": Metric(TASK, "Reward spread", "The standard deviation of the answers' rewards.", from_zero=True),
    "accuracy": Metric(
        TASK,
        "Accuracy",
        "How often the model is right. With preference data, how often it favours the better answer.",
        is_score=True,
    ),
    "margin": Metric(TASK, "Reward margin", "How strongly the model favours the better answer. It should grow."),
    "chosen_reward": Metric(TASK, "Reward of chosen answers", "The model's mean reward for the preferred answer."),
    "rejected_reward": Metric(TASK, "Reward of rejected answers", "The model's mean reward for the other answer."),
    "kl": Metric(TASK, "KL divergence", "How far the model is from its reference model or teacher.", "nats"),
    "entropy": Metric(TASK, "Entropy", "How varied the sampling is. Near 0, answers stop differing.", "nats per token"),
    "answer_length": Metric(TASK, "Answer length", "The mean length of the sampled answers.", "tokens", from_zero=True),
    "cut_off": Metric(TASK, "Truncated answers", "Answers that reached max_new_tokens.", "%", 100, from_zero=True),
    "turns": Metric(TASK, "Turns", "The mean number of the model's turns in an episode.", from_zero=True),
    "tool_calls": Metric(TASK, "Tool calls", "The mean number of calls in an episode.", from_zero=True),
    "tool_failures": Metric(
        TASK, "Failed tool calls", "The mean number of failed calls in an episode.", from_zero=True
    ),
    "unfinished": Metric(
        TASK, "Unfinished episodes", "Episodes that ran out of turns or room.", "%", 100, from_zero=True
    ),
    "flat_groups": Metric(
        TASK,
        "Groups with equal rewards",
        "Prompts whose answers all got the same reward. The model learns nothing from them.",
        "%",
        100,
        from_zero=True,
    ),
    "unscored": Metric(TASK, "Unscored answers", "Answers that no reward function scored.", "%", 100, from_zero=True),
    "lr": Metric(OPTIMISATION, "Learning rate", "The rate that the schedule set for each step.", from_zero=True),
    "grad_norm": Metric(
        OPTIMISATION,
        "Gradient norm",
        "The L2 norm of the whole gradient, before clipping. Spikes can signal instability.",
        from_zero=True,
    ),
    "loss_scale": Metric(
        OPTIMISATION, "Loss scale", "The factor on the loss in fp16. It is halved after an overflow.", from_zero=True
    ),
    "tokens_per_s": Metric(SPEED, "Throughput", "Over all devices together.", "tokens per second", from_zero=True),
    "mfu": Metric(
        SPEED, "Model FLOPs utilisation", "The share of the GPUs' peak speed in use.", "%", 100, from_zero=True
    ),
    "peak_memory": Metric(SPEED, "Peak memory", "On the rank that uses the most.", "GiB", 2**-30, from_zero=True),
    "data_wait_s": Metric(
        SPEED, "Wait for data", "How long the slowest rank waited for its batch.", "ms", 1000, from_zero=True
    ),
    "grad_norm/": Metric(LAYERS, "Gradient norm by layer", "The L2 norm of each layer's gradient."),
    "weight_norm/": Metric(LAYERS, "Weight norm by layer", "The L2 norm of each layer's trainable weights."),
    "update_norm/": Metric(LAYERS, "Update norm by layer", "The L2 norm of the change in each layer's weights."),
    "expert_load/": Metric(
        LAYERS, "Expert load by layer", "The busiest expert's tokens, relative to the mean. 1 is perfect balance."
    ),
}

_BENCHMARK_METRICS = {
    "acc": "accuracy",
    "acc_norm": "length-normalised accuracy",
    "exact_match": "exact match",
    "word_perplexity": "perplexity per word",
    "byte_perplexity": "perplexity per byte",
    "bits_per_byte": "bits per byte",
    "f1": "F1",
    "mcc": "Matthews correlation",
    "bleu": "BLEU",
}


def described(field: str, is_in_training: bool) -> tuple[str, Metric]:
    """Returns the key of the field's chart, and its description. Fields with one prefix before `/` share a chart."""
    prefix, slash, _ = field.partition("/")
    if prefix + slash in KNOWN:
        return prefix + slash, KNOWN[prefix + slash]
    group = LOSSES if "loss" in prefix else OTHER if is_in_training else EVALUATION
    key = prefix + slash if prefix in (*KNOWN, "loss") else prefix
    return key, Metric(group, prefix, is_score=not is_in_training)


def benchmark_title(benchmark: str, metric: str) -> str:
    """`metric` is lm-eval's name, with the filter after a comma if there is one."""
    name, _, answer_filter = metric.partition(",")
    return f"{benchmark}: {_BENCHMARK_METRICS.get(name, name)}" + (f" ({answer_filter})" if answer_filter else "")
