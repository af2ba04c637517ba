"""The sandbox on hosts with an older bubblewrap, or with a limit on user namespaces."""

import os

import pytest

from infra.errors import InputError
from infra.sandbox import bubblewrap
from rewardstream import Sample
from tests.support.parts import program
from tests.support.rewards import load

# This stands in for bubblewrap 0.6, which neither Debian nor conda-forge has. TEST_BWRAP_0_6 may name the real one.
WITHOUT_SIZE = """
case " $* " in
  *" --help "*) {bwrap} --help | grep -v -e --size ;;
  *" --size "*) echo "bwrap: Unknown option --size" >&2; exit 1 ;;
  *) exec {bwrap} "$@" ;;
esac
"""
FILLS = """
import time
for n in range(300):
    with open(f"{folder}/{{n}}", "wb") as file:
        file.write(bytes(2**20))
time.sleep(1)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that puts a shell script on PATH as `bwrap`. In the script, {bwrap} is the real program."""
    real = program("bwrap")

    def install_script(script):
        (tmp_path / "bwrap").write_text("#!/bin/sh\n" + script.format(bwrap=real))
        (tmp_path / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install_script


@pytest.mark.parametrize("tests", ["assert x == 1", {"inputs": [""], "outputs": ["1"]}])
def test_bubblewrap_0_6_grades_solutions_and_limits_their_files(install, tests):
    install(f'exec {os.environ["TEST_BWRAP_0_6"]} "$@"' if os.environ.get("TEST_BWRAP_0_6") else WITHOUT_SIZE)
    reward = load("code", seconds=20)

    def score(solution):
        return reward(Sample(response=f"{solution}\nx = 1\nprint(x)", ground_truth=tests))["score"]

    assert score("open('/tmp/small', 'w').write('fine')") == 1
    assert [score(FILLS.format(folder=folder)) for folder in bubblewrap.SCRATCH_FOLDERS] == [0, 0]


def test_a_bubblewrap_before_0_5_is_refused(install):
    install("{bwrap} --help | grep -v -e --size -e --perms")
    with pytest.raises(InputError, match=r"bubblewrap 0\.5 or later"):
        load("code")


@pytest.mark.parametrize(
    ("error", "setting", "value"),
    [
        ("setting up uid map: Permission denied", "kernel.apparmor_restrict_unprivileged_userns", 1),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", "kernel.apparmor_restrict_unprivileged_userns", 1),
        ("No permissions to creating new namespace", "kernel.unprivileged_userns_clone", 0),
        ("Creating new namespace failed: No space left on device", "user.max_user_namespaces", 0),
    ],
)
def test_the_error_names_the_setting_that_forbids_namespaces(install, tmp_path, monkeypatch, error, setting, value):
    install(f'[ "$1" = --help ] && exec {{bwrap}} --help\necho "bwrap: {error}" >&2\nexit 1')
    monkeypatch.setattr(bubblewrap, "_SYSCTL", tmp_path)
    with pytest.raises(InputError, match="In a container"):
        load("code")
    (file := tmp_path.joinpath(*setting.split("."))).parent.mkdir()
    file.write_text(f"{value}\n")
    with pytest.raises(InputError, match=f"{setting} is {value}.*sysctl"):
        load("code")
