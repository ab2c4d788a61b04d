"""What every stored folder shares: manifests, locks, the list of our own files, digests and the cache."""
