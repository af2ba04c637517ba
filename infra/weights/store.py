"""The weight store: the place where the trainer puts weights, and from which the agent workers load them.

A *publication* is one set of weights: a folder of files with a unique id. The trainer writes it to the weight store,
and then announces its id in Redis. The store is in the output folder (`shared_folder.py`), unless
`trainer.weights_url` names another place (`remote/`).
"""

from pathlib import Path

from infra.output import OutputFolder
from infra.settings.schema import TrainerSettings
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.cache import open_cache
from infra.weights.remote.outages import check_bucket
from infra.weights.shared_folder import SharedFolderStore


def open_weight_store(output: Path) -> SharedFolderStore:
    """Returns the store within a run's output folder."""
    return SharedFolderStore(OutputFolder(output).weights)


async def check_weight_store(settings: TrainerSettings, *, for_writing: bool) -> str | None:
    """Raises InputError for a mistake in `weights_url` or `weights_cache`. Returns the reason if the store is down."""
    if not settings.weights_url:
        return None
    open_cache(settings.weights_cache)
    return await check_bucket(Bucket(settings.weights_url.get_secret_value()), for_writing=for_writing)
