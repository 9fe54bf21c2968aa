"""Choosing among an operation's candidates by checking and timing them on this machine."""
