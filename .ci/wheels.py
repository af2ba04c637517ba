"""Downloads into wheels/ what the GPU tests and the GPU benchmark need on a machine without a network.

Usage: wheels.py PYTHON_VERSION ARCHITECTURE, such as 3.12 x86_64
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "wheels"
# The GPU machine must have these packages already, because they are large and must suit its driver and each other.
EXPECTED = ("torch", "transformers", "accelerate", "peft", "numpy", "safetensors")
# These are for Parquet files, data sets on the hub, the reward `math` and the dashboard, which no GPU test uses.
UNUSED = ("datasets", "pyarrow", "math-verify", "duckdb", "plotly")
TOOLS = ["pytest", "pytest-timeout", "hypothesis"]
OLDEST_GLIBC, NEWEST_GLIBC = 17, 28


def gather(python: str, architecture: str) -> None:
    """Replace the contents of wheels/ with packages for the given Python version and processor."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    expected = [line for line in declared if Requirement(line).name in EXPECTED]
    carried = [line for line in declared if Requirement(line).name not in (*EXPECTED, *UNUSED)] + TOOLS

    # pip would evaluate the dependencies' markers for this interpreter, so uv chooses the versions.
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--only-binary", ":all:", "-"]
    resolve += ["--python-version", python, "--python-platform", f"{architecture}-manylinux_2_{NEWEST_GLIBC}"]
    pins = subprocess.check_output(resolve, input="\n".join([*carried, "pip"]), text=True)

    shutil.rmtree(FOLDER, ignore_errors=True)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
    download += ["--dest", str(FOLDER), "--python-version", python, "--requirement", "/dev/stdin"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(OLDEST_GLIBC, NEWEST_GLIBC + 1))]
    subprocess.run(
        [*download, *(f"--platform={tag}_{architecture}" for tag in tags)], input=pins, text=True, check=True
    )

    # The lists hold version ranges, so that pip keeps every package of the GPU machine that is new enough.
    for name, lines in (("expected.txt", expected), ("requirements.txt", carried)):
        (FOLDER / name).write_text("".join(f"{line}\n" for line in lines))
    mebibytes = sum(path.stat().st_size for path in FOLDER.iterdir()) / 2**20
    print(f"wheels/ holds {mebibytes:.0f} MiB for Python {python} on {architecture}.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    gather(*sys.argv[1:])
