"""The recipe's `tasks.grpo`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, PositiveInt, field_validator, model_validator

from trainer_core import api


class RewardOptions(api.Options):
    source: Annotated[str, Field(min_length=1)]
    """`file.py:function`, a reward model's folder, or `math`."""
    weight: FiniteFloat = 1.0
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """It is logged as `reward/NAME`. By default the function's or the folder's."""

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @property
    def is_function(self) -> bool:
        return api.names_a_function(self.source)

    @property
    def is_math(self) -> bool:
        return self.source == "math"

    @property
    def label(self) -> str:
        if self.name or self.is_function:
            return self.name or self.source.rpartition(":")[2]
        return self.source.rstrip("/").removesuffix("/model").rpartition("/")[2]


class GrpoOptions(api.Options):
    free_keys = ("gather", "reward_timeout")

    rewards: Annotated[list[RewardOptions], Field(min_length=1)]
    """Each is `file.py:function`, a reward model's folder or `math`; or `{source: ..., weight: 0.5, name: ...}`."""
    group: Annotated[int, Field(ge=2)] = 8
    """Answers to each prompt. `train.global_batch` counts prompts, and `train.micro_batch` answers."""
    eval_group: PositiveInt = 1
    """Answers to each held-out prompt."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in an answer. With the prompt's they must fit in `data.seq_len`."""
    temperature: api.Positive = 1.0
    """Of the sampling, and of the probabilities in the loss."""
    beta: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    """The weight of the KL divergence from the starting model, which is kept only if this is above 0."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """What a token's loss is divided by: the step's answer tokens; or the step's answers, times its own answer's
    length or `max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation the advantages are divided by."""
    mask_cut_off: bool = False
    """Leave out of the loss the answers that reach `max_new_tokens` without ending."""
    answers_at_once: PositiveInt = 64
    """The most that a rank writes in one batch, though never less than a group. It sets the cache's size."""
    gather: Literal["auto"] | bool = "auto"
    """Sharded engines: gather the weights once for all of a step's answers, and not for each token. `auto` does where
    they fit."""
    reward_timeout: api.Duration | None = None
    """How long a function may take over one batch of answers. By default a sixth of `train.hang_timeout`."""

    @field_validator("rewards", mode="before", json_schema_input_type=str | RewardOptions | list[str | RewardOptions])
    @classmethod
    def _one_or_more(cls, rewards: Any) -> Any:
        return [rewards] if isinstance(rewards, str | dict) else rewards

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        labels = [reward.label for reward in self.rewards]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two rewards are called {twice[0]}; write one as {{source: ..., name: ...}}")
        return self
