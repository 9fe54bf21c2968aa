"""Finding, opening and decoding pictures and clips. `modalities.py` lists the kinds."""
