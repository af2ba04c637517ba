import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(part):
    """A laptop may lack a part. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {part}")


def public_data(name):
    """Public data sets are not part of the project. They are in TEST_DATA, or in shared/data beside the checkout."""
    path = Path(os.environ.get("TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"needs the public data set {name}")
    return path
