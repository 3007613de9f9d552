"""This package turns a job's state into a schema and pages of bytes, and back."""
