"""One request for a completion, from its first byte to its last, or until its client leaves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tenor.runtime.logging import logger
from tenor.server.errors import ApiError, as_api_error, json_response
from tenor.server.jobs import Job, Progress
from tenor.server.limits import CLIENT_SECONDS, REPLY_PART_BYTES, Limits
from tenor.server.replies import Reply, event
from tenor.server.schema import Body, parse_body
from tenor.server.served_model import ServedModel
from tenor.server.worker import Worker

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """It does its work while it is being sent, which is the only time that the client's leaving can be heard."""

    def __init__(self, kind: type[Body], served: ServedModel, worker: Worker, limits: Limits, for_owner: bool) -> None:
        super().__init__()
        self._for_owner = for_owner
        self._kind, self._served, self._worker, self._limits = kind, served, worker, limits
        # None says that the client has left.
        self._news: asyncio.Queue[Progress | None] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        send = partial(_send_in_parts, send)

        async def respond(response: Response) -> None:
            await response(scope, receive, send)

        try:
            body, job = await self._accept(Request(scope, receive))
        except ClientDisconnect:
            return
        except Exception as error:
            await respond(as_api_error(error).response())
            return
        watcher = asyncio.create_task(self._watch(receive))
        try:
            reply, first = Reply(body, self._served, job, self._for_owner), await self._news.get()
            if body.stream and first and not first.error:
                await self._stream(reply, first, send)
            elif response := await self._whole(reply, first):
                await respond(response)
        except TimeoutError:
            logger.warning(f"Cut off a client that read nothing for {CLIENT_SECONDS} seconds.")
        except asyncio.CancelledError:
            # The time for a shutdown is up. Uvicorn has said so, and would add a traceback for each request.
            return
        finally:
            watcher.cancel()
            job.is_cancelled = True

    async def _accept(self, request: Request) -> tuple[Body, Job]:
        self._worker.check_room()
        raw = await _read(request, self._limits.body_bytes)
        report = partial(_from_engine, asyncio.get_running_loop(), self._news.put_nowait)

        def prepare() -> tuple[Body, Job]:
            body = parse_body(raw, self._kind)
            return body, Job(body, self._served, self._limits, report)

        body, job = await run_in_threadpool(prepare)
        self._worker.submit(job)
        return body, job

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._news.put_nowait(None)

    async def _whole(self, reply: Reply, news: Progress | None) -> Response | None:
        pieces = []
        while news:
            if news.error:
                return as_api_error(news.error).response()
            pieces += news.pieces
            if news.is_last:
                # With log-probabilities, it can be megabytes.
                return await run_in_threadpool(json_response, await run_in_threadpool(reply.whole, pieces))
            news = await self._news.get()
        return None

    async def _stream(self, reply: Reply, news: Progress | None, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while news:
            if news.error:
                text = event(as_api_error(news.error).body)
            else:
                text = reply.chunks(news.pieces) + "".join(reply.closing() if news.is_last else ())
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not news.is_last})
            news = None if news.is_last else await self._news.get()


async def _send_in_parts(send: Send, message: Message) -> None:
    """Uvicorn buffers whatever it is given until the client reads it, and waits only before the next message."""
    body = message.get("body", b"")
    for start in range(0, len(body) or 1, REPLY_PART_BYTES):
        end = start + REPLY_PART_BYTES
        part = {"body": body[start:end], "more_body": message.get("more_body") or end < len(body)} if body else {}
        async with asyncio.timeout(CLIENT_SECONDS):
            await send({**message, **part})


def _from_engine(loop: asyncio.AbstractEventLoop, put: Callable[[Progress], None], progress: Progress) -> None:
    # A second Ctrl-C closes the loop without waiting for the engine.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(put, progress)


async def _read(request: Request, most: int) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {most:,} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    raw = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > most:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {CLIENT_SECONDS} seconds.") from None
    return bytes(raw)
