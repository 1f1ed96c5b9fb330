"""The routes of OpenAI's API, which hand each request to the decoding worker and write what comes back."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Executor

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from qlora_dist.config.serving import ServeSettings
from qlora_dist.errors import InputError
from qlora_dist.serving.choices import ChoiceUpdate
from qlora_dist.serving.guard import RequestGuard, json_response
from qlora_dist.serving.jobs import Job, JobBuilder
from qlora_dist.serving.model import ServedModel
from qlora_dist.serving.protocol import ApiError, JsonObject
from qlora_dist.serving.responses import ResponseWriter
from qlora_dist.serving.worker import Client, DecodingWorker

Updates = asyncio.Queue[ChoiceUpdate | ApiError]


def create_app(
    model: ServedModel, name: str, settings: ServeSettings, worker: DecodingWorker, encoding: Executor
) -> FastAPI:
    """The application. `encoding` has one thread, which builds the jobs while the event loop goes on."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(RequestGuard, settings=settings)
    for kind in (ApiError, InputError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    builder = JobBuilder(model, name)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "qlora-dist"}
    card["max_model_len"] = model.prompts.max_length

    async def respond(request: Request, build: Callable[[bytes], Job]) -> Response:
        loop, queue = asyncio.get_running_loop(), Updates()

        def send(update: ChoiceUpdate | ApiError) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(queue.put_nowait, update)

        def submit(body: bytes) -> Job:
            worker.submit(job := build(body), client)
            return job

        client = Client(send)
        request.state.cleanup.callback(setattr, client, "is_gone", True)
        body, request.state.body = request.state.body, None
        job = await loop.run_in_executor(encoding, submit, body)
        writer, updates = ResponseWriter(job, name), _read_updates(queue, len(job.choices))
        if job.asked.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                _stream(writer, updates), headers=headers, media_type="text/event-stream"
            )
        return json_response(writer.whole([it async for it in updates]))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await respond(request, builder.build_chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, builder.build_completion)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def retrieve_model(asked: str) -> Response:
        builder.check_model_name(asked)
        return json_response(card)

    return app


async def _read_updates(queue: Updates, choices: int) -> AsyncIterator[ChoiceUpdate]:
    while choices:
        if isinstance(update := await queue.get(), ApiError):
            raise update
        choices -= bool(update.finish_reason)
        yield update


async def _stream(writer: ResponseWriter, updates: AsyncIterator[ChoiceUpdate]) -> AsyncIterator[str]:
    def events(chunks: Iterable[JsonObject]) -> str:
        return "".join(f"data: {json.dumps(it)}\n\n" for it in chunks)

    try:
        yield events(writer.opening_chunks())
        async for update in updates:
            if text := events(writer.chunks(update)):
                yield text
                # With a full queue, nothing else would let the loop see a client leave.
                await asyncio.sleep(0)
        yield events(writer.closing_chunks()) + "data: [DONE]\n\n"
    except ApiError as error:
        yield events([error.body])


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, InputError):
        error = ApiError.from_input_error(error)
    elif isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        error = ApiError(error.status_code, f"{error.detail}. This server has {routes}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The request failed. See the server's log.")
    return json_response(error.body, error.status)
