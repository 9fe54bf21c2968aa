"""The data that packages pass to each other."""
