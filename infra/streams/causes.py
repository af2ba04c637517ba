"""What an error of Redis means: an outage, a mistake in `redis.url`, or neither."""

from redis import exceptions

from infra.streams.address import Address

_OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.OutOfMemoryError, exceptions.ReadOnlyError)
_CLUSTER_OUTAGES = (exceptions.ClusterError, exceptions.TryAgainError, exceptions.RedisClusterException)
# It cannot write to its disk; a script is running; it has too few replicas; it became a replica during a read.
_OUTAGE_REPLIES = ("MISCONF", "BUSY ", "NOREPLICAS", "UNBLOCKED force")
_DENIALS_IN_SCRIPTS = ("The user executing the script", "ACL failure in script")  # Redis 7.0; later ones


def is_outage(error: Exception) -> bool:
    """Whether the same call may succeed later."""
    return isinstance(error, (*_OUTAGES, *_CLUSTER_OUTAGES)) or str(error).startswith(_OUTAGE_REPLIES)


def mistake_behind(error: Exception, address: Address) -> str | None:
    """What is wrong with `redis.url`, if that is the cause."""
    if isinstance(error, exceptions.NoPermissionError) or str(error).startswith(_DENIALS_IN_SCRIPTS):
        return f"Redis at {address} does not let the user of redis.url do this: {error}"
    if any(isinstance(cause, exceptions.AuthenticationError) for cause in (error, error.__cause__)):
        return f"Redis at {address} refused the user or password of redis.url"
    # Of each Sentinel's error, redis-py keeps only the text.
    if address.kind == "sentinel" and str(error).count("AuthenticationError") >= len(address.hosts):
        return f"redis.url: the Sentinels at {address} refused the login. Give ?sentinel_password=PASSWORD"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"redis.url: {error} Name its authority with ?ssl_ca_certs=FILE"
    if isinstance(error, exceptions.AskError) and address.kind != "cluster":
        return f"Redis at {address} is part of a Cluster. Use redis+cluster://"
    if "DB index" in str(error):
        return f"redis.url: Redis at {address} has no database of that number"
    return None
