"""Turns input files into batches of records and edges. formats.py lists the formats."""
