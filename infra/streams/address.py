"""The forms of `redis.url`: one server, a master that Sentinels know, or a Cluster."""

from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from redis.connection import parse_url

from infra.errors import InputError

_ADVICE = (
    "redis.url is not a URL such as redis://HOST:PORT/0, unix:///PATH, redis+sentinel://HOST:PORT,HOST:PORT/MASTER "
    "or redis+cluster://HOST:PORT"
)


@dataclass(frozen=True)
class Address:
    kind: Literal["server", "sentinel", "cluster"]
    url: str = field(repr=False)
    hosts: list[tuple[str, int]]
    master: str
    options: dict[str, Any] = field(repr=False)
    """For a connection: the user, the password, TLS and the URL's query."""

    @classmethod
    def parse(cls, url: str) -> "Address":
        scheme, _, rest = url.partition("://")
        plain, _, kind = scheme.partition("+")
        try:
            if not kind:
                return cls("server", url, [], "", parse_url(url))
            parts = urlsplit(f"//{rest}".replace("[", "%5B").replace("]", "%5D"))
            login, at, listed = parts.netloc.rpartition("@")
            master, _, database = parts.path.strip("/").partition("/")
            hosts = [urlsplit(f"//{unquote(host)}") for host in listed.split(",")]
            options = parse_url(f"{plain}://{login}{at}host/{database}?{parts.query}")
            if (
                kind not in ("sentinel", "cluster")
                or bool(master) != (kind == "sentinel")
                or not all(h.hostname for h in hosts)
            ):
                raise ValueError(kind)
            options = {key: value for key, value in options.items() if key not in ("host", "connection_class")}
            usual = 26379 if kind == "sentinel" else 6379
            places = [(str(host.hostname), host.port or usual) for host in hosts]
            return cls(kind, url, places, unquote(master), options | ({"ssl": True} if plain == "rediss" else {}))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise InputError(_ADVICE) from None

    def connect(self, library: Any, **settings: Any) -> Any:
        """A client of `redis` or `redis.asyncio`. `settings` beat the URL's query."""
        options = self.options | settings
        try:
            if self.kind == "server":
                pool = library.ConnectionPool(**library.connection.parse_url(self.url) | settings)
                pool.make_connection()  # only this checks the options in the URL
                return library.Redis.from_pool(pool)
            if self.kind == "cluster":
                nodes = [library.cluster.ClusterNode(*host) for host in self.hosts]
                return library.RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)
            own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
            tls = {key: value for key, value in options.items() if key.startswith("ssl")}
            asking = {**own, **tls, "socket_timeout": 2, "socket_connect_timeout": 2, "retry": options.get("retry")}
            return library.Sentinel(self.hosts, sentinel_kwargs=asking, **options).master_for(self.master)
        except (TypeError, ValueError):
            raise InputError(_ADVICE) from None

    def __str__(self) -> str:
        """Without the password."""
        if self.hosts:
            return ",".join(f"{host}:{port}" for host, port in self.hosts)
        return str(
            self.options.get("path") or f"{self.options.get('host', 'localhost')}:{self.options.get('port', 6379)}"
        )
