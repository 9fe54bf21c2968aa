"""Vision encoders: pictures, tiles and frames in, embeddings for the text model out."""
