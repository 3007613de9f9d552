"""Checkpoints and live migration."""
