"""A stand-in for an H100, on which CUDA code runs without a GPU. CONTRIBUTING.md explains it."""
