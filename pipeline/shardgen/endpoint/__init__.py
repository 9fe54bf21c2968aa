"""Answering requests through an OpenAI-compatible server, in place of a loaded model. Nothing here imports torch."""
