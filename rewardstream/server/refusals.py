"""The error with which the server turns a request down."""

from collections.abc import Mapping

from aiohttp import web


class RefusedRequest(Exception):
    """A request that the server does not score. The caller gets the HTTP status, and the message as JSON."""

    def __init__(
        self, status: int, message: str, *, row: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """`row` is the index in `samples` of the row that is at fault, if one is."""
        super().__init__(message)
        self.status, self.row, self.headers = status, row, headers

    def response(self) -> web.Response:
        body = {"error": str(self)} | ({} if self.row is None else {"row": self.row})
        return web.json_response(body, status=self.status, headers=self.headers)
