"""A job's state as bytes, and back."""
