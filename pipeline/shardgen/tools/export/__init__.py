"""`shardgen export`. Each format is one function, and one line in `formats.py`."""
