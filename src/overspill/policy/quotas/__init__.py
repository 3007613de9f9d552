"""This package decides how GPU memory is divided among tenants. It has no clock and no I/O."""
