"""Vision-language models: their image processor and their vision encoder."""
