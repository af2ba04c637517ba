"""A real S3-compatible server for tests: SeaweedFS, on loopback and without telemetry."""

import json
import socket
import urllib.request
from pathlib import Path

import s3fs

from tests.support.parts import program
from tests.support.processes import Commands, wait_for

KEY, SECRET = "AKIAREWARDSTREAMTEST", "se/cret+0f7he5t0re"
BUCKET = "weights"

_SERVICES = ("master", "volume", "filer", "s3")


def _port_options():
    """Return options that give each of SeaweedFS's services free ports on loopback."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2 * len(_SERVICES))]
    names = [f"{service}.{kind}" for service in _SERVICES for kind in ("port", "port.grpc")]
    ports = {name: server.getsockname()[1] for name, server in zip(names, servers, strict=True)}
    for server in servers:
        server.close()
    return ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0, "master.telemetry": "false"}


def _remove_sockets(options):
    """Remove the Unix sockets that a killed server leaves in /tmp. They are named after its ports."""
    for name, port in options.items():
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock") if "port" in name else ():
            path.unlink()


class S3Server:
    """A server with one bucket, as a context manager. `files` is an fsspec client of it."""

    def __init__(self, folder):
        self._folder, self._options = folder, _port_options()
        self._commands = Commands(folder, program("weed"))
        self.port = self._options["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint, use_listings_cache=False)

    def url(self, path, *, login=f"{KEY}:{SECRET}@", endpoint=None):
        """Return a value for `trainer.weights_url`."""
        return f"s3://{login}{path}?endpoint_url={endpoint or self.endpoint}"

    def __enter__(self):
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.start()
        self.files.mkdir(BUCKET)
        self.files.pipe_file(f"{BUCKET}/first", bytes(2**16))  # This waits for the bucket's volumes.
        self.files.rm_file(f"{BUCKET}/first")
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start the server on the data that it had."""
        options = self._options | {"dir": self._folder, "s3.config": self._folder / "s3.json"}
        options |= {"master.volumeSizeLimitMB": 256, "volume.max": 100, "master.peers": "none"}
        self.process = self._commands.start("server", "-s3", *(f"-{name}={value}" for name, value in options.items()))
        wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()
        _remove_sockets(self._options)

    def _answers(self):
        assert self.process.poll() is None, self.process.log.read_text()
        try:
            return urllib.request.urlopen(f"{self.endpoint}/healthz", timeout=5).status == 200
        except OSError:
            return False
