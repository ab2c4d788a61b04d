"""Turns a run's checkpoint into a model for other tools."""
