"""Finding input files, reading their rows, and making requests from them. It needs no torch."""
