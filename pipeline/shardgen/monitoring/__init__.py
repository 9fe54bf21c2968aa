"""Events: their types, and everywhere that they go."""
