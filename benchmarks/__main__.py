"""The command that runs the benchmarks: `python -m benchmarks [NAME...]`."""

import importlib
import os
import sys

from benchmarks.report import HEADER

USUAL = (
    "scoring",
    "scaling",
    "sharing",
    "code_tests",
    "gateway",
    "reward_model",
    "quickstart",
    "credit",
    "distillation",
    "overlap",
    "stragglers",
    "stragglers_quickstart",
    "trainer_step",
    "trees",
    "packing",
    "sharded_loading",
    "whole_step",
    "weights",
    "memory",
    "dashboard",
    "large_rows",
    "large_data",
)
NAMES = (*USUAL, "gpu")

if unknown := set(sys.argv[1:]).difference(NAMES):
    sys.exit(f"there is no benchmark {min(unknown)!r}. They are {', '.join(NAMES)}")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the peers are installed, and so are compiled
print(HEADER)
for name in sys.argv[1:] or USUAL:
    importlib.import_module(f"benchmarks.{name}").main()
