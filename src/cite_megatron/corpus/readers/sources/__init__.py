"""Parquet, JSON and delimited text only hold rows. The modules here say what the rows mean."""
