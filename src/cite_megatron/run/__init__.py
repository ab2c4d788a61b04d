"""A run as it is stored: its settings, its record and its checkpoints. Nothing here imports megatron."""
