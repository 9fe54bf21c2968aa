"""`Generator`, for Python callers."""
