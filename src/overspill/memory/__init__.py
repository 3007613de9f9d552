"""Spaces, buffers and staging: the only caller of the C core."""
