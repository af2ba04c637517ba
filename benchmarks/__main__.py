"""The command that runs the benchmarks: `python -m benchmarks [NAME...]`."""

import importlib
import os
import sys

from benchmarks.support.report import HEADER

FOLDERS = {
    "services": "scoring scaling sharing code_tests gateway reward_model memory dashboard",
    "training": "quickstart credit distillation overlap stragglers stragglers_quickstart "
    "whole_step weights large_rows large_data",
    "engine": "trainer_step trees packing sharded_loading gpu",
}
MODULES = {name: f"benchmarks.{folder}.{name}" for folder, names in FOLDERS.items() for name in names.split()}

if unknown := set(sys.argv[1:]).difference(MODULES):
    sys.exit(f"there is no benchmark {min(unknown)!r}. They are {', '.join(MODULES)}")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the peers are installed, and so are compiled
print(HEADER)
for name in sys.argv[1:] or [name for name in MODULES if name != "gpu"]:
    importlib.import_module(MODULES[name]).main()
