"""Starts muster's code in a Python process of a job, and then runs the `sitecustomize` that it hides."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    import _muster

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

if "_muster" in sys.modules:
    _muster.start()

_own = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
finally:
    sys.modules.setdefault("sitecustomize", _own)
