"""Configuration of the lit tests: run `lit tests/lit`, or `lit .`."""

import atexit
import os
import shutil
import sys
import sysconfig
import tempfile

import lit.formats

config = globals()["config"]  # lit provides it.
root = os.path.dirname(os.path.abspath(__file__))

config.name = "rowmax"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_source_root = root
# lit would search every folder, .venv too. Inputs/ holds files that tests read.
config.excludes = [*(set(os.listdir(root)) - {"tests"}), "unit", "e2e", "Inputs"]
config.test_exec_root = tempfile.mkdtemp(prefix="rowmax-lit-")
atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)

# The tools beside the Python that runs lit, whether or not its environment is activated.
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
config.environment["ROWMAX_CACHE_DIR"] = os.environ.get(
    "ROWMAX_CACHE_DIR", os.path.join(tempfile.gettempdir(), "rowmax-test-cache")
)
config.substitutions += [(r"\bFileCheck\b", "filecheck"), ("%python", f'"{sys.executable}"')]
