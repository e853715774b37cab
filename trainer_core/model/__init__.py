"""transformers models: configs, tokenizers, adapters, weights, the next-token loss and fast kernels."""
