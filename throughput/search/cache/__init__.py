"""The folder of `cache=`, which keeps scores and models from one search to the next."""
