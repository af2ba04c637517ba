"""The layout of a run's output folder, and functions that write to it safely."""

import errno
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from infra.errors import ReportedError, RunError

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class OutputFolder:
    """The paths of everything in a run's output folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "run.json"
        self.resolved_config = root / "config.resolved.json"
        self.status = root / "status.json"
        self.stop_notice = root / "stopped.json"
        self.metrics = root / "metrics.jsonl"
        self.evaluations = root / "evaluations"
        self.shadow = root / "shadow.jsonl"
        self.final = root / "final"
        self.journal = root / "journal"
        self.checkpoints = root / "checkpoints"
        self.weights = root / "weights"
        self.archive = root / "archive"
        self.failures = root / "failures"
        self.tokens = root / "tokens"
        self.tokenizer = self.tokens / "tokenizer.json"
        self.tensorboard = root / "tensorboard"
        self.offline = root / "offline"
        self.baselines = root / "baselines"
        """The evaluations of other models. They do not depend on the run, so they are not among its `results`."""
        self.rewound = root / "rewound"
        self.lock = root / "trainer.lock"
        self.owner_id = root / "trainer.token"
        """The file with the owner id of the trainer that may write to this folder."""
        self.weights_namespace = root / "weights.token"
        """The file that names the run's folder at `trainer.weights_url`. It stays when the `results` are deleted."""
        self.redis = root / "redis"

    def results(self) -> list[Path]:
        """Return the paths of everything that the trainer writes, apart from the run record and the lock."""
        reports = [
            self.resolved_config,
            self.status,
            self.stop_notice,
            self.metrics,
            self.shadow,
            self.evaluations,
            self.archive,
            self.failures,
            self.tokens,
            self.tensorboard,
            self.offline,
            self.rewound,
        ]
        return [*reports, self.final, self.journal, self.checkpoints, self.weights, self.owner_id]

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"{step:06d}.jsonl"


def batch_stem(kind: str, step: int) -> str:
    """Return the name, without a suffix, of a step's or an evaluation's file in `failures/` or `tokens/`."""
    return f"{step:06d}-eval" if kind == "eval" else f"{step:06d}"


def remove(path: Path) -> None:
    """Remove a file or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def drop_torn_line(path: Path) -> None:
    """Remove an incomplete last line, which a crash or a full disk may leave in a file that is appended to."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
        os.truncate(path, end)


def paths_by_step(folder: Path) -> list[tuple[int, Path]]:
    """Return the files and folders in `folder` that are named after a step, each with its step, in no order."""
    return [(int(path.stem), path) for path in folder.glob("*") if path.stem.isdecimal()]


@contextmanager
def atomically(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a draft path at which to write a file or folder, and then rename the draft to `target`.

    Readers never see a partly written target. If the block raises, the draft is removed.
    """
    draft = start_draft(target)
    try:
        yield draft
        commit(draft, target, durable=durable)
    finally:
        remove(draft)


@contextmanager
def explaining_a_full_disk(output: OutputFolder) -> Iterator[None]:
    """Turn an error that a full disk caused into a RunError with advice, and remove the drafts to free their space."""
    try:
        yield
    except ReportedError:
        raise
    except Exception as error:
        if not (cause := full_disk_cause(error)):
            raise
        for draft in (*output.root.glob(".*.draft"), *output.root.glob("*/.*.draft")):
            with suppress(OSError):  # A background thread may still be writing there.
                remove(draft)
        advice = "Nothing is lost: free some space, and the same command resumes the run"
        raise RunError(f"cannot write to {output.root}: {cause}. {advice}") from error


def full_disk_cause(error: Exception) -> str | None:
    """Return the system's words for a full disk, if that is the error. safetensors' own errors have no errno."""
    return next((text for text in map(os.strerror, _DISK_FULL_ERRORS) if text in str(error)), None)


def start_draft(target: Path) -> Path:
    """Return a hidden, unused path at which to write the next `target`. `commit` then puts the draft in place."""
    draft = target.with_name(f".{target.name}.draft")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    return draft


def commit(draft: Path, target: Path, *, durable: bool = True) -> None:
    """Rename a draft to `target`. With `durable`, the target is on the disk when this returns."""
    if draft.is_dir():
        _share_like_folder(draft)
    if durable:
        sync_all(draft)
    if target.is_dir():
        remove(target)
    draft.replace(target)
    if durable:
        _sync(target.parent)


def sync_all(path: Path) -> None:
    """Wait until a file, or a folder with all that is in it, is on the disk."""
    for each in (*path.rglob("*"), path):
        _sync(each)


def _share_like_folder(folder: Path) -> None:
    """Let whoever may read the folder read its tensors too. safetensors makes its files private, whatever the umask."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # Some network disks have no permissions.
            path.chmod(folder.stat().st_mode & 0o666)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
