"""This package implements `overspill doctor`, `configure` and `select`."""
