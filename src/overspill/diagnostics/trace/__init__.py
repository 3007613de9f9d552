"""This package records traces, reads and writes their files, and reports on them."""
