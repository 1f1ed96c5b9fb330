"""A GGUF file by llama.cpp's own tools, checked in its server, and a Modelfile for Ollama."""
