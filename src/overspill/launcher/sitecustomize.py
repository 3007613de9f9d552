"""This module arms the weight planner, restores the import path, and runs the user's own one.

Every Python under `overspill run` starts with it, so it keeps to syntax that all versions have.
"""

import os
import sys

if sys.version_info >= (3, 11):  # noqa: UP036
    __import__("_overspill_autostart").watch_for_pytorch()

_here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != _here]
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
