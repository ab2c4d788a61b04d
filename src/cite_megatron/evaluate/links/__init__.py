"""The `score` command: asks a trained model about the links of the user's own papers."""
