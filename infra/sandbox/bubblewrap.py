"""The bubblewrap options that isolate untrusted code, and the settings of a host that keep bubblewrap from working."""

import contextlib
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

SCRATCH_FOLDERS = ("/tmp", "/dev/shm")
SCRATCH_BYTES = 64 * 2**20

_SYSTEM_PATHS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_SYSCTL = Path("/proc/sys")
# Each setting, the value with which it forbids user namespaces, and the remedy.
_NAMESPACE_SETTINGS = {
    "kernel.apparmor_restrict_unprivileged_userns": (
        "1",
        "Give bwrap an AppArmor profile with the rule `userns,`, or set it to 0 with sysctl",
    ),
    "kernel.unprivileged_userns_clone": ("0", "Set it to 1 with sysctl"),
    "user.max_user_namespaces": ("0", "Raise it with sysctl"),
}


@cache
def has_option(bwrap: str, option: str) -> bool:
    """Return whether this bubblewrap program knows an option."""
    return option in subprocess.run([bwrap, "--help"], capture_output=True, text=True, check=False).stdout.split()


def advice_for_host() -> str:
    """Return what to change on this machine after bubblewrap has failed to set up its namespaces."""
    for name, (forbidding, remedy) in _NAMESPACE_SETTINGS.items():
        with contextlib.suppress(OSError):
            if _SYSCTL.joinpath(*name.split(".")).read_text().strip() == forbidding:
                return f"This host restricts user namespaces, because {name} is {forbidding}. {remedy}"
    return "In a container, the seccomp and AppArmor profiles must allow user namespaces and a new /proc"


def bubblewrap_options(packages: list[str], *, with_sizes: bool) -> list[str]:
    """Return options under which code can read only the system's programs, Python, and these folders of packages.

    Without `with_sizes`, the caller must limit the scratch folders itself.
    """
    options = [
        "--die-with-parent",
        "--new-session",
        "--unshare-net",
        "--unshare-pid",
        "--unshare-ipc",
        "--unshare-uts",
    ]
    if os.geteuid() == 0:
        options += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        # bubblewrap's own first process would have the code's user, so the code could take over its memory and files.
        options += ["--unshare-user", "--as-pid-1"]
    options += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(SCRATCH_BYTES)] if with_sizes else []
    for scratch in SCRATCH_FOLDERS:
        options += ["--perms", "1777", *size, "--tmpfs", scratch]
    python = [Path(sys.executable).resolve(), Path(sys.base_prefix, sys.platlibdir)]
    paths = (*map(Path, _SYSTEM_PATHS), *python, *map(Path, packages))
    # The folders that lead to packages under /tmp must be read-only, or the code could swap them for its own.
    leading = sorted({str(path.parents[-3]) for path in paths if path.parent.parent.is_relative_to("/tmp")})
    options += [word for folder in leading for word in ("--tmpfs", folder)]
    for path in paths:
        if not any(path.is_relative_to(folder) and path != Path(folder) for folder in _SYSTEM_PATHS):
            options += [word for parent in reversed(path.parents[:-1]) for word in ("--dir", str(parent))]
            options += ["--ro-bind-try", str(path), str(path)]
    options += [word for folder in (*leading, "/", "/dev") for word in ("--remount-ro", folder)]
    return [*options, "--chdir", "/tmp"]
