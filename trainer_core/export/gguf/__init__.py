"""Exports a checkpoint as GGUF, for llama.cpp and Ollama."""
