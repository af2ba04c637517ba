"""The code of release 0.1, from the repository's history, for tests that run it beside today's."""

import subprocess

import pytest

from tests.support.parts import ROOT

RELEASE = "d2020d6"


def unpack_release(folder):
    """Write the release's files to `folder`, and return the environment in which Python imports them."""
    try:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs the commit {RELEASE} in git")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder)}
