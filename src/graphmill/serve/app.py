"""The routes: from HTTP to a service's methods and back."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from graphmill.serve import limits, messages, openapi
from graphmill.serve.access import Access
from graphmill.serve.connections import computing
from graphmill.serve.limits import Refused, UnknownIds
from graphmill.serve.metrics import MEDIA_TYPE, Metrics
from graphmill.serve.model_source import ModelSource
from graphmill.serve.openapi import QUERIES
from graphmill.serve.services.base import Service
from graphmill.serve.workers import BUSY, TimeBudget, Workers
from graphmill.sources.spelling import Spelling, did_you_mean
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import format_size

_SMALL_BODY = 1 << 14  # It is decoded on the event loop, and a larger one by a worker.
_JSON = "application/json"
_SCRIPTS = "common", "form", "answers", "explanations", "page"  # Each uses those before it.
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

Handler = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("graphmill")


class App:
    def __init__(self, source: ModelSource, access: Access) -> None:
        self._source, self._access, self._limits = source, access, source.context.limits
        self._workers = Workers(self._limits.max_queue)
        self._hints = TimeBudget(limits.HINT_SHARE, limits.HINT_SECONDS)
        self._arriving = 0  # bytes of the bodies that are being received
        self._metrics = Metrics(source, self._workers)
        self._decoders = {name: msgspec.json.Decoder(query.request) for name, query in QUERIES.items()}
        routes = [
            *(self._route("POST", f"/v1/{name}", partial(self._query, name)) for name in QUERIES),
            self._route("GET", "/v1/model", self._model),
            self._route("GET", "/metrics", self._prometheus),
            self._route("GET", "/healthz", self._health, is_open=True),
            self._route("GET", "/openapi.json", self._openapi, is_open=True),
            self._route("GET", "/", partial(_page, *_read_page()), is_open=True),
        ]
        self._paths = [route.path for route in routes]
        self.asgi = Starlette(routes=routes, exception_handlers={HTTPException: self._no_route})
        self.asgi.router.redirect_slashes = False

    def close(self) -> None:
        self._workers.close()

    def _route(self, method: str, path: str, handler: Handler, is_open: bool = False) -> Route:
        async def endpoint(request: Request) -> Response:
            started = time.perf_counter()
            try:
                self._access.check(request.headers, is_open)
                response = await handler(request)
            except UnknownIds as refusal:
                response = await self._not_found(refusal)
            except Refused as refusal:
                response = _failure(refusal)
            except InputError as error:  # Its message may name the server's files, so only the log gets it.
                log.warning(f"{path}: {error}")
                response = _failure(Refused("the model cannot answer this. The server's log says why."))
            except Exception:
                logging.getLogger("uvicorn.error").exception(f"{path} failed")
                response = _failure(Refused("the server has a fault. Its log has the details.", 500))
            self._metrics.observe(path, response.status_code, time.perf_counter() - started)
            return response

        return Route(path, endpoint, methods=[method])

    async def _query(self, name: str, request: Request) -> Response:
        declared = request.headers.get("content-length")
        if declared is not None and int(declared) > self._limits.max_body:
            raise self._too_large()
        body = await self._body(request)  # Before it takes a seat, which a stalled client would keep from others.
        query = self._decode(name, body) if len(body) <= _SMALL_BODY else None
        if query is not None:
            with self._source.hold() as service:
                if service.is_quick(query):
                    return Response(_answer(service, name, query), media_type=_JSON)
        with self._workers.seat(), computing(request.scope):
            content = await self._workers.run(lambda: self._answer_now(name, query or self._decode(name, body)))
        return Response(content, media_type=_JSON)

    def _answer_now(self, name: str, query: messages.Request) -> bytes:
        with self._source.hold() as service, np.errstate(all="ignore"):  # A service checks what it returns.
            return _answer(service, name, query)

    async def _not_found(self, refusal: UnknownIds) -> Response:
        """With the nearest ids, unless unknown ones come so often that the search would take time from the answers."""

        def search() -> list[Spelling]:
            with self._source.hold() as service:
                return service.spellings(refusal.type).nearest(refusal.first)

        nearest: list[Spelling] = []
        with suppress(Refused), self._workers.seat(), self._hints.turn():
            nearest = await self._workers.run(search)
        error = f"{refusal.cause}. {did_you_mean(nearest)}" if nearest else str(refusal)
        failure = messages.Failure(error, refusal.unknown, [messages.Suggestion(*one) for one in nearest])
        return Response(msgspec.json.encode(failure), refusal.status, media_type=_JSON)

    async def _body(self, request: Request) -> bytearray:
        """With a timer, and not `wait_for`, whose task would cost a lookup a tenth of its time."""
        body, task, loop = bytearray(), asyncio.current_task(), asyncio.get_running_loop()
        assert task
        timer = loop.call_later(limits.BODY_SECONDS, task.cancel, "late")
        try:
            async for piece in request.stream():
                body += piece
                self._arriving += len(piece)
                if len(body) > self._limits.max_body:
                    raise self._too_large()
                if len(body) > _SMALL_BODY and self._arriving > self._workers.room * self._limits.max_body:
                    raise Refused(BUSY, 503)
        except ClientDisconnect:
            raise Refused("the client left before its body ended.", 400) from None
        except asyncio.CancelledError as reason:
            if reason.args != ("late",):
                raise
            raise Refused(
                f"the body took over {limits.BODY_SECONDS:g} seconds to arrive. Send it at once.", 408
            ) from None
        finally:
            timer.cancel()
            self._arriving -= len(body)
        return body

    def _too_large(self) -> Refused:
        return Refused(
            f"the body is over the limit of {format_size(self._limits.max_body)}. Send smaller batches.", 413
        )

    def _decode(self, name: str, body: bytearray) -> messages.Request:
        try:
            return self._decoders[name].decode(body.removeprefix(b"\xef\xbb\xbf"))
        except msgspec.ValidationError as error:
            wrong = re.fullmatch(r"Object contains unknown field `(.{1,80})`", str(error))
            hint = suggest(wrong[1], QUERIES[name].request.__struct_fields__) if wrong else "/v1/model has examples."
            raise Refused(f"{str(error)[:300]}. {hint}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            byte = re.search(r"\(byte (\d+)\)", str(error))
            there = body[int(byte[1]) : int(byte[1]) + 20].decode(errors="replace") if byte else ""
            is_gap = there.lstrip("-").startswith(("NaN", "Inf"))  # Python's json writes those, and JSON has neither.
            remedy = "Write a missing number as null" if is_gap else 'Send one like {"ids": [7]}'
            cause = str(error)[:300] + f", at {there!r}" * bool(there)
            raise Refused(f"the body is not JSON in UTF-8: {cause}. {remedy}.", 400) from None

    async def _model(self, request: Request) -> Response:
        with (lease := self._source.hold()) as service:
            return _json(service.describe(lease.name))

    async def _health(self, request: Request) -> Response:
        with self._source.hold() as service:
            return _json(messages.Health("ok", service.version))

    async def _prometheus(self, request: Request) -> Response:
        return Response(self._metrics.render(), media_type=MEDIA_TYPE)

    async def _openapi(self, request: Request) -> Response:
        examples = {}
        with suppress(Refused):  # They hold ids, so only those who may ask get them.
            self._access.check(request.headers, is_open=False)
            with self._source.hold() as service:
                examples = service.examples()
        return _json(openapi.document(self._limits, self._access.has_token, examples))

    async def _no_route(self, request: Request, error: Any) -> Response:
        if error.status_code == 405:
            response = _failure(Refused(f"this route takes {error.headers['Allow']}.", 405))
            response.headers.update(error.headers)
            return response
        return _failure(Refused(f"there is no such route. {suggest(request.scope['path'][:80], self._paths)}", 404))


def _answer(service: Service, name: str, query: messages.Request) -> bytes:
    return msgspec.json.encode(getattr(service, name)(query))


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type=_JSON)


def _failure(refusal: Refused) -> Response:
    content = msgspec.json.encode(messages.Failure(str(refusal)))
    return Response(content, refusal.status, _ADVICE.get(refusal.status), _JSON)


def _read_page() -> tuple[str, dict[str, str]]:
    """The page as one file, and headers that let it run its own script and reach this server alone."""
    folder = Path(__file__).with_name("page")
    page, style = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css"))
    script = "".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; connect-src 'self'; "
    page = page.replace("<style></style>", f"<style>{style}</style>").replace(
        "<script></script>", f"<script>{script}</script>"
    )
    return page, {"Content-Security-Policy": policy + "img-src data:; form-action 'none'; frame-ancestors 'none'"}


async def _page(page: str, headers: dict[str, str], request: Request) -> Response:
    return Response(page, headers=headers, media_type="text/html")
