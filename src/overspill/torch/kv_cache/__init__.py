"""A KV cache in the pages that the weights leave."""
