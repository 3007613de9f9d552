"""This package holds what every layer uses: errors, sizes, RAM, files and text."""

import sys

package = sys.modules["overspill"]
"""This is the top package. Its `__path__` has two folders in an editable install."""
