"""The server's routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specfed_mpi.library.outputs import Done, Output
from specfed_mpi.prompts.layout import CHAT_URL, COMPLETION_URL
from specfed_mpi.records import openai_format
from specfed_mpi.serve import access
from specfed_mpi.serve.backend import Backend, Steps
from specfed_mpi.serve.chunks import ChunkWriter, event
from specfed_mpi.serve.errors import ApiError, client_left
from specfed_mpi.serve.options import Options
from specfed_mpi.serve.reading import ApiRequest, RequestReader

BODY_SECONDS = 60
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def _body(request: Request, limit: int) -> bytes:
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError(415, "Send the request with the header Content-Type: application/json.")
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                if len(data) + len(part) > limit:
                    raise ApiError(413, f"The request is over the limit of {limit} bytes.")
                data += part
    except TimeoutError:
        raise ApiError(408, f"The request took over {BODY_SECONDS} s to arrive.") from None
    except ClientDisconnect:
        raise client_left() from None
    return bytes(data)


class _Outcome(AsyncExitStack):
    """Holds what a request for a completion uses until its response has been sent."""

    status = 499  # A request keeps this status if its client leaves first.


async def _whole(asked: ApiRequest, steps: Steps, outcome: _Outcome) -> Response:
    done = {one.choice: one.row async for step in steps for one in step if isinstance(one, Done)}
    rows, outcome.status = [done[choice] for choice in sorted(done)], 200
    return JSONResponse(openai_format.completion(asked.heading, rows, asked.is_chat))


async def _events(
    asked: ApiRequest, first: list[Output], later: Steps, outcome: _Outcome
) -> AsyncIterator[bytes]:
    writer = ChunkWriter(asked)
    yield writer.write(first)
    try:
        async for step in later:
            yield writer.write(step)
    except ApiError as error:
        outcome.status = error.status
        yield event(error.body)
    else:
        outcome.status = 200
        yield writer.end()


async def _streamed(asked: ApiRequest, steps: Steps, outcome: _Outcome) -> Response:
    """The response starts with the first output, so that an earlier error has its own status."""
    events = _events(asked, await anext(steps), steps, outcome)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    return JSONResponse(error.body, error.status, _HEADERS.get(error.status))


def _checking(check: Callable[[Any, str | None], None], api_key: str | None) -> list[Any]:
    async def dependency(request: Request) -> None:
        check(request.headers, api_key)

    return [Depends(dependency)]


def build_app(
    backend: Backend, reader: RequestReader, options: Options, api_key: str | None
) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        dependencies=_checking(access.refuse_web_pages, api_key),
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
    )
    keyed = APIRouter(dependencies=_checking(access.check_key, api_key))
    model = {"id": options.name, "object": "model", "created": int(time.time())}
    model["owned_by"] = "specfed_mpi"

    async def counted() -> AsyncIterator[_Outcome]:
        outcome = _Outcome()
        try:
            async with outcome:
                yield outcome
        except Exception as error:
            outcome.status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            backend.metrics.requests.labels(outcome.status).inc()

    async def complete(request: Request, outcome: _Outcome, is_chat: bool) -> Response:
        asked = reader.read(await _body(request, options.max_request_bytes), is_chat)
        # Once a request's body has been read, the only message left to receive is its end.
        steps = await outcome.enter_async_context(backend.running(asked, request.receive))
        return await (_streamed if asked.streams else _whole)(asked, steps, outcome)

    @keyed.post(CHAT_URL)
    async def chat(request: Request, outcome: Annotated[_Outcome, Depends(counted)]) -> Response:
        return await complete(request, outcome, is_chat=True)

    @keyed.post(COMPLETION_URL)
    async def text(request: Request, outcome: Annotated[_Outcome, Depends(counted)]) -> Response:
        return await complete(request, outcome, is_chat=False)

    @keyed.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @keyed.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        reader.check_model(name)
        return JSONResponse(model)

    @keyed.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(backend.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        if backend.has_failed:
            raise ApiError(503, "The server is ending after a fault.")
        return JSONResponse({"status": "ok"})

    app.include_router(keyed)
    return app
