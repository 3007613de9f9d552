"""This package pages saved activations, gradients and optimizer state, in the weights' budget."""
