import os
import shlex
import shutil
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


def downloaded(model):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        missing(f"{model} ({error})")
    return model


def peer_command(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs a command in {variable}")
    return shlex.split(os.environ[variable])


def program(name):
    return shutil.which(name) or missing(name)
