"""One job from start to end. `lifecycle.py` has the order of its steps."""
