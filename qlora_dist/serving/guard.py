"""What stands before the API: the key, the checks against browsers, the limits, and noticing that a client has left."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import json
from collections.abc import Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qlora_dist.config.serving import ServeSettings
from qlora_dist.serving.protocol import ApiError

_UPLOAD_SECONDS = 120


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Writes ASCII, which holds even half a surrogate pair from a model's tool call."""
    return Response(json.dumps(body), status, headers, "application/json")


class RequestGuard:
    """ASGI middleware. A request that passes has its `state.body`, and a `state.cleanup` that ends with it."""

    def __init__(self, app: ASGIApp, settings: ServeSettings) -> None:
        self._app = app
        self._key_digest = None if settings.key is None else _digest(settings.key)
        self._most_requests = settings.max_requests
        self._most_bytes = int(settings.max_request_mib * 2**20)
        self._host = settings.host.lower()
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.ExitStack() as cleanup:
            try:
                self._check_sender(request)
                self._take_slot(cleanup)
                request.state.body, request.state.cleanup = await self._read_body(request), cleanup
            except ClientDisconnect:
                return
            except ApiError as error:
                await json_response(error.body, error.status)(scope, receive, send)
                return
            await self._run_until_client_leaves(scope, receive, send)

    def _check_sender(self, request: Request) -> None:
        headers = request.headers
        if self._key_digest is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if (
                not hmac.compare_digest(_digest(given.strip()), self._key_digest)
                or scheme.lower() != "bearer"
            ):
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        elif not self._is_own_name(headers.get("host", "")):
            # A web page can have its own name resolved to this machine, and then read the responses.
            raise ApiError(403, "Without --api_key, this server answers only under the name localhost.")
        # A page can send a form or plain text to any site, but JSON only if the site agrees.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise ApiError(415, "The Content-Type must be application/json.")

    def _is_own_name(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name in ("localhost", self._host)

    def _take_slot(self, cleanup: contextlib.ExitStack) -> None:
        if self._open_requests >= self._most_requests:
            message = (
                f"The server has {self._most_requests} request(s) already (--max_requests). Try again soon."
            )
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._open_requests += 1
        cleanup.callback(self._free_slot)

    def _free_slot(self) -> None:
        self._open_requests -= 1

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > self._most_bytes:
                        limit = f"{self._most_bytes:,} bytes (--max_request_mib)"
                        raise ApiError(413, f"The body is over the limit of {limit}.")
        except TimeoutError:
            raise ApiError(408, f"The body took over {_UPLOAD_SECONDS} seconds to arrive.") from None
        return bytes(body)

    async def _run_until_client_leaves(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def never() -> Message:
            return await asyncio.Future()

        # The body has been read, so all that can still arrive is the end of the connection.
        answering, leaving = (
            asyncio.ensure_future(self._app(scope, never, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answering


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time tells nothing of the key's length either."""
    return hashlib.sha256(key.encode()).digest()
