"""A Hugging Face model as it lies on disk. Nothing here imports megatron."""
