"""This package pages KV caches, in the part of the budget that the weights leave."""
