"""Attention, matrix products, what the machine offers, and the gate."""
