"""This package runs unmodified programs on paged memory: `overspill run` and `overspill.enable`."""
