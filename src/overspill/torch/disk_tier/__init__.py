"""Weights with no raw home: packed alone, or left in their files."""
