"""A checkpoint as llama.cpp and Ollama read it."""
