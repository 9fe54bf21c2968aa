"""Loading models, and one thin decoder a family."""
