"""fakeredis on a Unix socket, for machines without a Redis."""

import socket
import sys
from typing import Any

from fakeredis import TcpFakeServer


class _Server(TcpFakeServer):
    address_family = socket.AF_UNIX
    request_queue_size = 128

    def get_request(self) -> tuple[socket.socket, Any]:
        """fakeredis tells clients apart by their addresses, and a Unix socket's clients have none."""
        connection, _ = self.socket.accept()
        return _Connection(fileno=connection.detach()), ("unix", next(self.client_ids))


class _Connection(socket.socket):
    def sendall(self, data: Any, flags: int = 0, /) -> None:
        """fakeredis makes the descriptor non-blocking, which would break off a reply that overfills the buffer."""
        with self.dup() as waiting:
            waiting.settimeout(60)
            socket.socket.sendall(waiting, data, flags)

    def getsockname(self) -> tuple[str, int]:
        return "unix", 0

    getpeername = getsockname


if __name__ == "__main__":
    _Server(sys.argv[1]).serve_forever()  # type: ignore[arg-type]
