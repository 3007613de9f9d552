"""Choosing GPUs by UUID, and explaining what CUDA will choose."""
