"""Trains the user's real models on a pool of workers, sharing what work it can."""
