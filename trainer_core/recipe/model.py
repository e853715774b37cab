"""The recipe's `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Count, Positive, Text, Texts

_LIMITS = {
    ("hidden_size", "d_model", "n_embd", "head_dim"): 2**16,
    ("intermediate_size", "moe_intermediate_size", "d_ff", "n_inner"): 2**19,
    ("num_hidden_layers", "num_layers", "num_decoder_layers", "n_layer"): 2**12,
    ("num_attention_heads", "num_heads", "n_head", "num_local_experts", "num_experts", "n_routed_experts"): 2**14,
    ("vocab_size",): 2**24,
}


class Lora(Options):
    rank: Count = 16
    """The inner size of each adapter's two matrices."""
    alpha: Positive = 32
    """An adapter's output is scaled by `alpha / rank`."""
    rslora: bool = False
    """Rank-stabilised LoRA: scale by `alpha / sqrt(rank)` instead."""
    dora: bool = False
    """DoRA: also train the length of each row of an adapted weight."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the input of the linear layers' adapters."""
    targets: Annotated[Texts, Field(min_length=1)] = ["all-linear"]
    """Patterns of the linear layers and fused experts to adapt, as in `[q_proj, v_proj]`. `all-linear` is all but the
    output layer."""
    train_in_full: Texts = []
    """Patterns of modules that train whole, and are saved with the adapter."""
    adapter: Text | None = None
    """A peft adapter to start from: a folder or hub name. It sets the keys above but `dropout` and `train_in_full`,
    and brings its base's quantisation, revision, config and tokenizer."""


class Init(Options):
    scale_outputs: bool = False
    """Divide the projections into the residual stream by `sqrt(2 * layers)`, as Megatron and GPT-2 do."""
    mup_base_width: Count | None = None
    """muP: the `hidden_size` at which `optimizer.lr` and the config's `initializer_range` were tuned."""


class Model(Options):
    open_keys = ("quantize",)

    path: Text | None = None
    """A folder or hub name. Without one, `config` is a whole config and the weights are fresh."""
    revision: Text | None = None
    """A branch, tag or commit of the hub model at `path`. A run stays with the commit that it started from."""
    config: FreeKeys = {}
    """Changes to the transformers config, at any depth. What they do not name stays as it is. A whole config needs
    `model_type`; its vocabulary defaults to the tokenizer's."""
    init: Init = Field(default_factory=Init)
    """Changes to fresh weights."""
    tokenizer: Text | None = None
    """A folder, a hub name or `bytes`. Defaults to `path`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model at `path`. A tokenizer's code is never run."""
    freeze: Texts = []
    """Patterns of parameter names that do not train."""
    attention: Literal["sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3"] | None = None
    """transformers' `attn_implementation`. By default `sdpa` where the model has it, which uses flash kernels."""
    load_at_once: Count = 2
    """Ranks of one node that read weights at the same time."""
    activation_checkpointing: bool | Count = False
    """Compute each block's activations again in the backward pass, to save memory; or, given N, each N-th block's."""
    lora: Lora | None = None
    """Train low-rank adapters beside frozen weights. `{}` takes the defaults."""
    quantize: Literal["nf4"] | None = None
    """With `lora`: hold the frozen linear layers in four bits (QLoRA)."""
    chat_template: Text | None = None
    """In place of the tokenizer's own: a `.jinja` file, a tokenizer whose template to take, or the built-in `plain`."""
    add_tokens: Texts = []
    """Special tokens to add to the vocabulary. The embeddings grow, and train under LoRA too."""
    special_tokens: dict[Literal["bos_token", "eos_token", "pad_token", "unk_token"], Text] = {}
    """The tokens that play these roles, as in `{eos_token: <|im_end|>}`. A new one is added to the vocabulary. Under
    LoRA that takes `add_tokens` too, without which a new pad token is left out."""

    _commits: dict[str, str] = PrivateAttr(default_factory=dict)
    """For each hub repository of a launch, as `name@revision`."""
    _trained_config: dict[str, Any] | None = PrivateAttr(default=None)
    """In a continued run: the transformers config in its checkpoint."""
    _trained_format: Any = PrivateAttr(default=None)
    """Likewise, its PromptFormat."""

    @field_validator("config")
    @classmethod
    def _within_limits(cls, config: dict[str, Any]) -> dict[str, Any]:
        for keys, most in _LIMITS.items():
            for key in keys:
                if isinstance(config.get(key), int | float) and config[key] > most:
                    raise ValueError(f"{key} is {config[key]:,}, and the most is {most:,}; lower it")
        return config

    @field_validator("lora", mode="before")
    @classmethod
    def _switched(cls, lora: Any) -> Any:
        return {} if lora is True else None if lora is False else lora

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.path is None and "model_type" not in self.config:
            raise ValueError("give model.path (a folder or hub name), or model.config with a model_type such as llama")
        if self.path is None and self.revision is not None:
            raise ValueError("model.revision is of a model on the hub; give model.path, or remove it")
        if self.path is not None and self.init != Init():
            raise ValueError("model.init is for fresh weights, and model.path has trained ones; remove one")
        if self.attention and "attn_implementation" in self.config:
            raise ValueError("model.attention and model.config.attn_implementation say the same; keep one")
        if self.quantize and self.lora is None:
            raise ValueError("model.quantize freezes the weights; add model.lora, or remove it")
        if self.path is None and self.lora is not None:
            raise ValueError("model.lora adapts trained weights; give model.path, or set model.lora=null")
        return self
