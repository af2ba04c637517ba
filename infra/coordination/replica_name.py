"""The name under which all processes of a run lock one of the policy's replicas."""

import socket
from urllib.parse import urlsplit

from infra.addresses import is_loopback
from infra.settings.config import Config


def replica_name(url: str, config: Config) -> str:
    """Return the replica's URL, with this machine's name if other machines may have a replica at the same URL.

    With `trainer.weights_url`, each machine usually has a replica of its own, on loopback.
    """
    is_local = is_loopback(urlsplit(url).hostname or "")
    return f"{url} on {socket.gethostname()}" if is_local and config.trainer.weights_url else url
