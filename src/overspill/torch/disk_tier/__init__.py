"""The disk tier serves weights that have no backing buffer: they exist only packed, or on disk."""
