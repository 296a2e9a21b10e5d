"""Starts nanhound in each Python process of `nanhound run`, then gives way to the user's own sitecustomize.

A child of the program may be any Python, even Python 2, so this file keeps to the syntax that they all have.
"""

import os
import sys

folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
try:
    if "NANHOUND_OPTIONS" in os.environ and sys.version_info >= (3, 7):
        import importlib.util

        # By path, because this interpreter may have another nanhound installed, or none.
        spec = importlib.util.spec_from_file_location("nanhound", os.path.join(os.path.dirname(folder), "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["nanhound"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["nanhound"])
        importlib.import_module("nanhound._startup").arm()
except Exception as error:
    sys.stderr.write("nanhound: not tracing: " + repr(error) + "; install nanhound again\n")

# Python 2 empties a module that nothing holds.
this_module = sys.modules.pop("sitecustomize")
# If the user has none, site.py takes the ImportError to mean just that.
__import__("sitecustomize")
