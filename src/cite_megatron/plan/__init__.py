"""Resolves a config into the one plan that the loop, the dry run and the study read."""
