"""Reads adapters as peft and TensorRT-LLM save them, and writes the stored format."""
