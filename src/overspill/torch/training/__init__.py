"""Gradients, optimizer state and saved activations, within the budget of the weights."""
