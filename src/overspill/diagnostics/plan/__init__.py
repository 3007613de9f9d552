"""This package predicts what the runtime would do with a model, from its config alone."""
