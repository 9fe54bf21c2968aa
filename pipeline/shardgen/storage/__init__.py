"""Finding shards, reading rows and publishing result files."""
