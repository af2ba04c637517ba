"""Builds the producer, for the role of that name and for `check` and `eval`."""

from typing import TYPE_CHECKING

from infra.settings.config import Config
from rewardstream.configs import rewards_needing_ground_truth
from rewardstream.launcher.cores import usable_cores
from rewardstream.launcher.progress_bar import ProgressBar
from rewardstream.launcher.readiness import announce_progress, is_launched

if TYPE_CHECKING:
    from producers.producer import Producer

_MOST_HELPERS = 8  # Each loads the tokenizer, in about 200 MB.


def make_producer(config: Config) -> "Producer":
    """Read and check the config's data. This is slow, and blocks."""
    from producers.producer import Producer

    return Producer(
        config,
        needs_ground_truth=bool(rewards_needing_ground_truth(config)),
        on_progress=announce_progress if is_launched() else ProgressBar().update,
        processes=min(usable_cores(), _MOST_HELPERS),
    )
