"""The llama.cpp engine, which runs GGUF files with `llama-server`."""
