"""This package writes incremental checkpoints to a folder, and reads them back."""
