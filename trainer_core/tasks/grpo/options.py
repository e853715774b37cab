"""The recipe's `tasks.grpo`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, PositiveInt, field_validator, model_validator

from trainer_core import api


class RewardOptions(api.Options):
    source: Annotated[str, Field(min_length=1)]
    """Where the reward comes from: a function as `file.py:function`, a reward model's folder, or `math`."""
    weight: FiniteFloat = 1.0
    """The factor by which this reward is multiplied before the rewards are added up."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The name under which the reward is logged, as `reward/NAME`. The default is the name of the function or of the
    model's folder, or `math`."""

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
    free_keys = ("gather", "reward_timeout", "tool_timeout")

    rewards: list[RewardOptions] = []
    """The rewards that score each answer, which are added up. Each is a function as `file.py:function`, a reward
    model's folder, or `math`. To give one a weight or a name, write `{source: ..., weight: 0.5, name: ...}`. They
    may be left out only if the `environment` has a `get_reward`."""
    tools: list[api.FunctionName] = []
    """The functions that the model may call, each as `file.py:function`. They need type hints and a docstring."""
    environment: api.FunctionName | None = None
    """A class as `file.py:Class`, of which each episode gets an instance. It needs `reset`, may have `get_reward` and
    `get_reply`, and its other public methods are tools."""
    max_turns: PositiveInt = 10
    """The maximum number of turns that the model takes in an episode with `tools` or an `environment`."""
    tool_timeout: api.Duration | None = None
    """The time limit for a call to a tool, such as `30s`, after which the model gets an error. The default is a
    minute, or `reward_timeout` if that is shorter."""
    max_result_length: PositiveInt = 4000
    """The number of characters to which a tool's result is cut."""
    response_template: str | None = None
    """A JSON file with a transformers response template, which says how to read tool calls. By default it is the
    tokenizer's own, or the one that TRL has for the chat template."""
    group: Annotated[int, Field(ge=2)] = 8
    """The number of answers that are sampled for each training prompt. `train.global_batch` counts prompts, while
    `train.micro_batch` counts answers."""
    eval_group: PositiveInt = 1
    """The number of answers that are sampled for each held-out prompt."""
    max_new_tokens: PositiveInt = 256
    """The maximum number of tokens in an answer, or in one turn of an episode. The prompt and these tokens together
    must fit in `data.seq_len`."""
    temperature: api.Positive = 1.0
    """The sampling temperature. The probabilities in the loss use the same temperature."""
    beta: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    """The weight of the KL divergence from the starting model in the loss. A reference model is kept only if this is
    above 0."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """How the tokens' losses are normalised. `dapo` divides them by the number of answer tokens in the step. `grpo`
    divides them by the number of answers times the length of their own answer, and `dr_grpo` by the number of answers
    times `max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """The standard deviation that advantages are divided by. `group` uses that of the rewards for the same prompt,
    `batch` uses that of all rewards in the step, and `none` does not divide."""
    mask_cut_off: bool = False
    """Whether to exclude from the loss the answers that reach `max_new_tokens` without ending, and the episodes whose
    last turn is cut off."""
    answers_at_once: PositiveInt = 64
    """The maximum number of answers that a rank generates in one batch, although a batch always holds at least one
    group. Lower it if the key-value cache does not fit in memory."""
    gather: Literal["auto"] | bool = "auto"
    """Whether a sharded engine gathers the full weights once for all of a step's answers, instead of for each token.
    That is faster but takes more memory. `auto` gathers them once if they fit."""
    reward_timeout: api.Duration | None = None
    """The time limit for a reward function to score one batch of answers, and for an environment's `reset`,
    `get_reply` and `get_reward`. The default is a sixth of `train.hang_timeout`, and the maximum is a third of it."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    @field_validator("tools", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_tool_or_more(cls, tools: Any) -> Any:
        return [tools] if isinstance(tools, str) else tools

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
