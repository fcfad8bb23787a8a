"""The routes that list, upload and change LoRA adapters."""
