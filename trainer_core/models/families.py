"""What is known of transformers' model types."""

# transformers masks attention where positions restart, but only some of its models ask it to, and the others would
# read across documents without a word. A test runs each of these against its documents alone.
SEPARATING_MODELS = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
