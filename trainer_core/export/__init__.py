"""Exports trained models as safetensors or GGUF, and uploads them to the Hugging Face hub."""
