"""Keeping a run's index up to date with its output folder."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from infra.output import OutputFolder
from rewardstream.dashboard.index.cache import index_folder, locked
from rewardstream.dashboard.index.engine import QueryEngine
from rewardstream.dashboard.index.segments import EMPTY_SEGMENTS, Segment, plan_segments
from rewardstream.dashboard.index.snapshot import IndexSnapshot
from rewardstream.dashboard.stored.batches import FileChanged, list_batches
from rewardstream.dashboard.stored.shadow import list_shadow_parts
from trainer.checkpoints.run_record import recorded_id

_GRACE_SECONDS = 30  # A query, perhaps of another dashboard, may still read a segment that has been replaced.


class Indexer:
    """The builder of one run's index. One thread at a time calls `update`, and any thread may read `snapshot`."""

    def __init__(self, output: OutputFolder, cache: Path, engine: QueryEngine) -> None:
        self._output, self._engine = OutputFolder(output.root.resolve()), engine
        self._folder = index_folder(cache, output.root)
        self._complete_run_id: str | None = None
        self._unused_since: dict[Path, float] = {}
        self._is_closed = False
        self._write_missing(EMPTY_SEGMENTS)
        self.snapshot = IndexSnapshot(self._output, engine, self._folder, [])
        self.progress = 0.0
        """The share of the run's bytes that `snapshot` covers."""

    def update(self) -> None:
        """Index what the run has written since the last call."""
        while True:
            with contextlib.suppress(FileChanged):
                return self._index_listed_files()

    def close(self) -> None:
        """Make `update` return after the segment that it is writing, so that the process can end."""
        self._is_closed = True

    def _index_listed_files(self) -> None:
        """Write the missing segments, newest first. A run that is new here is shown while it is being indexed."""
        run_id = recorded_id(self._output)
        plan = plan_segments(run_id, list_batches(self._output), list_shadow_parts(self._output.shadow))
        self._write_missing(EMPTY_SEGMENTS)
        missing = {segment.name: segment for segment in plan if not (self._folder / segment.name).exists()}
        total = max(1, sum(segment.size for segment in plan))
        while missing:
            if self._is_closed:
                return
            if run_id != self._complete_run_id:
                self._publish([segment for segment in plan if segment.name not in missing])
                self.progress = min(0.99, 1 - sum(segment.size for segment in missing.values()) / total)
            self._write_missing([missing.popitem()[1]])
        self._publish(plan)
        self._complete_run_id, self.progress = run_id, 1.0
        self._remove_others([*EMPTY_SEGMENTS, *plan])

    def _write_missing(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            if not (self._folder / segment.name).exists():
                with locked(self._folder):
                    if not (self._folder / segment.name).exists():  # Another dashboard may have written it meanwhile.
                        segment.write(self._folder)

    def _publish(self, segments: Sequence[Segment]) -> None:
        snapshot = IndexSnapshot(self._output, self._engine, self._folder, segments)
        if snapshot.version != self.snapshot.version:
            self.snapshot = snapshot

    def _remove_others(self, segments: Sequence[Segment]) -> None:
        """Remove the segments that have been replaced, and the drafts of a dashboard that was killed."""
        names, now = {segment.name for segment in segments}, time.monotonic()
        with locked(self._folder):
            others = (path for path in self._folder.glob("*.parquet*") if path.name not in names)
            self._unused_since = {path: self._unused_since.get(path, now) for path in others}
            for path, since in self._unused_since.items():
                if now - since > _GRACE_SECONDS:
                    path.unlink(missing_ok=True)
