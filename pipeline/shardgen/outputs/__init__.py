"""The output folder: its manifest, checkpoints and result files. It needs no torch."""
