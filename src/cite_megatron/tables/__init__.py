"""Opens the files that users give: compression, archives, delimited text, JSON and Parquet."""
