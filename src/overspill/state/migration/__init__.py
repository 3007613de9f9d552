"""State on its way to another process."""
