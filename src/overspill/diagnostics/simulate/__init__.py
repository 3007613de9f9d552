"""Traces replayed through `policy/`, on machines and pagers that need not be at hand."""
