"""Puts the parts of the inputs together as a corpus."""
