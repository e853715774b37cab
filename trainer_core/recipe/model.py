"""The recipe's `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from trainer_core.recipe.options import SWITCH, FreeKeys, Options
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
    """The LoRA rank, which is the inner dimension of each adapter's two matrices."""
    alpha: Positive = 32
    """An adapter's output is scaled by `alpha / rank`."""
    rslora: bool = False
    """Use rank-stabilised LoRA, which scales an adapter's output by `alpha / sqrt(rank)` instead of `alpha / rank`."""
    dora: bool = False
    """Use DoRA, which also trains the magnitude of each row of an adapted weight."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout probability on the input of each linear layer's adapter."""
    targets: Annotated[Texts, Field(min_length=1)] = ["all-linear"]
    """Name patterns of the linear layers and fused experts that get adapters, as in `[q_proj, v_proj]`. `all-linear`
    selects all of them except the output layer."""
    train_in_full: Texts = []
    """Name patterns of modules whose own weights train and are saved with the adapter, like peft's
    `modules_to_save`."""
    adapter: Text | None = None
    """The folder or hub name of a peft adapter to start from. It determines the other keys of `model.lora`, except
    `dropout` and `train_in_full`. It also supplies its base model's quantisation, revision, config and tokenizer."""


class Init(Options):
    scale_outputs: bool = False
    """Divide the initial weights of the projections into the residual stream by `sqrt(2 * layers)`, as Megatron and
    GPT-2 do."""
    mup_base_width: Count | None = None
    """Setting this turns on muP. It is the `hidden_size` at which `optimizer.lr` and the config's `initializer_range`
    were tuned."""


class Vision(Options):
    train: bool = False
    """Train the vision tower and its projector as well as the language model. Under LoRA, they get adapters."""
    max_pixels: Annotated[int, Field(ge=32 * 32, le=2**26)] = 768 * 768
    """An image with more pixels than this is scaled down, in proportion, before the model's own processor sees it."""
    processor: FreeKeys = {}
    """Values that override those in the files of the model's processor, as in `{do_image_splitting: false}`. The
    finished model is saved with them."""


class Model(Options):
    open_keys = ("quantize", "quantize_experts")

    path: Text | None = None
    """The folder or hub name of the model to start from. Without it, the model is built from `model.config` and trained
    from scratch."""
    revision: Text | None = None
    """The branch, tag or commit of the hub model in `model.path`. A resumed run keeps the commit that it started
    from."""
    config: FreeKeys = {}
    """Values that override those of the model's transformers config, at any depth. Without `model.path`, this is the
    whole config and needs a `model_type`. Its vocabulary size then defaults to the tokenizer's."""
    init: Init = Field(default_factory=Init)
    """These options change how the weights are initialised when a model is trained from scratch."""
    tokenizer: Text | None = None
    """The folder or hub name of the tokenizer, or `bytes` for the built-in byte tokenizer. The default is
    `model.path`."""
    trust_remote_code: bool = False
    """Allow running the Python code that comes with the model in `model.path`. A tokenizer's code is never run."""
    freeze: Texts = []
    """Name patterns of the parameters to freeze, as in `[embed_tokens, layers.0]`."""
    attention: Literal["sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3"] | None = None
    """The attention kernel, which transformers calls `attn_implementation`. The default is `sdpa` if the model supports
    it, which uses torch's flash kernels."""
    load_at_once: Count = 2
    """The number of ranks on one node that read weights at the same time."""
    activation_checkpointing: bool | Count = False
    """Save memory by recomputing activations in the backward pass, which is also called gradient checkpointing. `true`
    does so for every block, and a number N for every N-th block."""
    offload_activations: bool = False
    """Recompute every block, and keep the blocks' inputs in host memory until the backward pass. This saves the most
    memory on [long rows](../guides/one-card.md#long-rows), and changes no result."""
    lora: Annotated[Lora | None, SWITCH] = None
    """Freeze the model and train [LoRA adapters](../guides/lora.md). `{}` uses the default settings."""
    quantize: Literal["nf4"] | None = None
    """With `nf4`, the frozen linear layers and experts are stored in four bits, as in
    [QLoRA](../guides/lora.md#qlora). This needs `model.lora`."""
    quantize_experts: bool = True
    """Whether `model.quantize` includes the fused experts of a mixture of experts. If the recipe leaves this out, a
    resumed run keeps its earlier value, and a run that starts from an adapter follows the adapter."""
    vision: Vision = Field(default_factory=Vision)
    """These options apply when the rows have [images](../guides/images.md)."""
    chat_template: Text | None = None
    """A chat template to use instead of the tokenizer's own. It is a `.jinja` file, another tokenizer whose template is
    copied, or the built-in `plain`."""
    add_tokens: Texts = []
    """Special tokens to add to the vocabulary. The embeddings are enlarged for them, and then train even under LoRA."""
    special_tokens: dict[Literal["bos_token", "eos_token", "pad_token", "unk_token"], Text] = {}
    """The tokens to use as `bos_token`, `eos_token`, `pad_token` or `unk_token`, as in `{pad_token: <pad>}`. A token
    that is new is added to the vocabulary. Under LoRA, a new token must also be listed in `model.add_tokens`, and a new
    pad token that is not listed is ignored."""

    _commits: dict[str, str] = PrivateAttr(default_factory=dict)
    """The commit of each hub repository that a launch uses, by `name@revision`."""
    _trained_config: dict[str, Any] | None = PrivateAttr(default=None)
    """In a resumed run, the transformers config from its checkpoint."""
    _trained_format: Any = PrivateAttr(default=None)
    """In a resumed run, the PromptFormat from its checkpoint."""

    @property
    def recompute_every(self) -> int:
        """Every N-th block's activations are recomputed, or none if this is 0."""
        return 1 if self.offload_activations else int(self.activation_checkpointing)

    @property
    def recompute_key(self) -> str:
        """The key that asks for recomputing."""
        return "model.offload_activations" if self.offload_activations else "model.activation_checkpointing"

    @field_validator("config")
    @classmethod
    def _within_limits(cls, config: dict[str, Any]) -> dict[str, Any]:
        for keys, most in _LIMITS.items():
            for key in keys:
                if isinstance(config.get(key), int | float) and config[key] > most:
                    raise ValueError(f"{key} is {config[key]:,}, and the most is {most:,}; lower it")
        return config

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.path is None and "model_type" not in self.config:
            raise ValueError("give model.path (a folder or hub name), or model.config with a model_type such as llama")
        if self.path is None and self.revision is not None:
            raise ValueError("model.revision needs a model on the hub; give model.path, or remove it")
        if self.path is not None and self.init != Init():
            raise ValueError("model.init is for training from scratch, but model.path is a trained model; remove one")
        if self.attention and "attn_implementation" in self.config:
            raise ValueError("model.attention and model.config.attn_implementation set the same thing; keep one")
        if self.offload_activations and self.activation_checkpointing > 1:
            raise ValueError("model.offload_activations recomputes every block; remove model.activation_checkpointing")
        if self.quantize and self.lora is None:
            raise ValueError("model.quantize freezes the weights; add model.lora, or remove it")
        if self.path is None and self.lora is not None:
            raise ValueError("model.lora adapts trained weights; give model.path, or set model.lora=null")
        return self
