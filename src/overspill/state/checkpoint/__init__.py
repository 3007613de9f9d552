"""State on a disk."""
