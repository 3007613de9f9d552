"""This package packs weights losslessly, in the form that docs/packing.md gives."""
