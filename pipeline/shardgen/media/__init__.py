"""Finding, opening and decoding media. `modalities.py` lists the kinds."""
