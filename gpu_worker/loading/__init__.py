"""Reading a Hugging Face model: its files, config and tensors."""
