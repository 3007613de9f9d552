"""Traces: recording one, its file, and the page that explains it."""
