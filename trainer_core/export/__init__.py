"""Finished models: safetensors, GGUF and the hub."""
