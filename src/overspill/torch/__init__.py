"""Paging the weights of PyTorch models."""
