"""This package pages arrays, for people who write their own kernels."""
