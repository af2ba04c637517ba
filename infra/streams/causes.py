"""Classifies the errors of Redis: an outage, a mistake in `redis.url`, or neither."""

from redis import exceptions

from infra.streams.address import Address

_OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.OutOfMemoryError, exceptions.ReadOnlyError)
_CLUSTER_OUTAGES = (exceptions.ClusterError, exceptions.TryAgainError, exceptions.RedisClusterException)
_OUTAGE_REPLIES = (
    "MISCONF",  # Redis cannot write to its disk.
    "BUSY ",  # A script is still running.
    "NOREPLICAS",  # Redis has too few replicas.
    "Script attempted to access a non local key",  # A Cluster is moving the run's slot.
    "UNBLOCKED force",  # Redis became a replica during a blocking read.
)
_DENIALS_IN_SCRIPTS = (
    "The user executing the script",  # Redis 7.0
    "ACL failure in script",  # later versions
)


def is_outage(error: Exception) -> bool:
    """Whether the same call may succeed later."""
    return isinstance(error, (*_OUTAGES, *_CLUSTER_OUTAGES)) or str(error).startswith(_OUTAGE_REPLIES)


def is_denial(error: BaseException | None) -> bool:
    """Whether Redis has refused a command or a key to the user."""
    return isinstance(error, exceptions.NoPermissionError) or str(error).startswith(_DENIALS_IN_SCRIPTS)


def mistake_behind(error: Exception, address: Address) -> str | None:
    """Return a message that says what is wrong with `redis.url`, or None if the error has another cause."""
    if is_denial(error):
        return f"Redis at {address} does not let the user of redis.url do this: {error}"
    if any(isinstance(cause, exceptions.AuthenticationError) for cause in (error, error.__cause__)):
        return f"Redis at {address} refused the user or password of redis.url"
    # redis-py keeps only the text of each Sentinel's error.
    if address.kind == "sentinel" and str(error).count("AuthenticationError") >= len(address.hosts):
        return f"redis.url: the Sentinels at {address} refused the login. Give ?sentinel_password=PASSWORD"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"redis.url: {error} Name its authority with ?ssl_ca_certs=FILE"
    if isinstance(error, exceptions.AskError) and address.kind != "cluster":
        return f"Redis at {address} is part of a Cluster. Use redis+cluster://"
    if "DB index" in str(error):
        return f"redis.url: Redis at {address} has no database of that number"
    return None
