"""Print the installed torch's folder, version and CUDA version as a CMake list."""

import importlib.util
import runpy
import sys
from pathlib import Path

spec = importlib.util.find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(f"torch is not installed for {sys.executable}")
folder = Path(spec.origin).parent
facts = runpy.run_path(str(folder / "version.py"))
print(folder, facts["__version__"], facts["cuda"] or "none", sep=";", end="")
