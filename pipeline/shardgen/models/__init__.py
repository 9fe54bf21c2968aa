"""Loading models, and a text model and a vision encoder for each family."""
