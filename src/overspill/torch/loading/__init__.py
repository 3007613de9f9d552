"""`offload.py` and `load.py` are the entry points, and `loader.py` moves the weights for both."""
