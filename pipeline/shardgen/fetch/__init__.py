"""Downloading rows' http(s) media, ahead of the threads that decode it. `fetcher.py` is the way in."""
