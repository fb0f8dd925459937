"""Limits for WebSockets under Channels: connects, open sockets and messages."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, cast

from asgiref.sync import sync_to_async
from django.http import HttpResponse

from django_throttlekit.engine.outcome import Outcome, Violation
from django_throttlekit.engine.pipeline import adecide
from django_throttlekit.engine.plan import may_block
from django_throttlekit.engine.reservation import Reservation, needs_settling
from django_throttlekit.policies import sharing
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.lifetime import aready_runtime
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.web import headers, responses
from django_throttlekit.web.callers import RequestCaller
from django_throttlekit.web.scopes import Scope, ScopeRequest, request_for

__all__ = ["RateLimitMiddleware"]

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[..., Awaitable[None]]

_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013  # close codes


class RateLimitMiddleware:
    """`connect` limits handshakes and, by its concurrency, open sockets. `messages` limits what a
    client sends. Each is a policy's name or a `Policy`."""

    def __init__(
        self,
        inner: Application,
        connect: Policy | str | None = None,
        messages: Policy | str | None = None,
    ) -> None:
        self.inner = inner
        self.connect, self.messages = (
            sharing.bindings_for([] if policy is None else [policy], "RateLimitMiddleware")
            for policy in (connect, messages)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":  # HTTP is for Django's middleware
            await self.inner(scope, receive, send)
            return
        runtime = await aready_runtime()
        request = request_for(scope, self.inner)
        await _close_old_connections(runtime)
        outcome = await adecide(runtime, RequestCaller(runtime.addressing, request), self.connect)
        ours = headers.build(outcome, outcome.refusal, {}, runtime.config.headers)
        if outcome.refusal:
            await receive()  # the client's `websocket.connect`
            await _refuse_handshake(request, send, outcome.refusal, ours)
            await _close_old_connections(runtime)
            return
        async with Reservation(runtime, outcome) as reservation:
            # A socket can stay open for days, so only its slot waits for the end.
            await reservation.aadjust({charge.key: charge.cost for charge in reservation.charges})
            await _close_old_connections(runtime)
            caller = RequestCaller(runtime.addressing, request, settles=False)
            socket = _Socket(self, caller, reservation, receive, send, ours)
            await self.inner(scope, socket.receive, socket.send)


class _Socket:
    """Stands between one open socket and its consumer."""

    def __init__(
        self,
        middleware: RateLimitMiddleware,
        caller: RequestCaller,
        reservation: Reservation,
        receive: Receive,
        send: Send,
        ours: Mapping[str, str],
    ) -> None:
        # A block under the policy for connects must close a socket that is open already.
        blocks = (binding._replace(counts=False) for binding in middleware.connect)
        self._bindings: tuple[Binding, ...] = (*middleware.messages, *blocks)
        self._caller, self._reservation, self._headers = caller, reservation, ours
        self._receive, self._send, self._closed = receive, send, False

    async def receive(self) -> Message:
        message = await self._receive()
        while self._closed and message["type"] == "websocket.receive":  # it was on its way
            message = await self._receive()
        if message["type"] == "websocket.receive" and (refusal := (await self._hit()).refusal):
            code = _TRY_AGAIN_LATER if responses.status_of(refusal) == 503 else _POLICY_VIOLATION
            self._closed = True
            await self._close(code, refusal)
            message = {"type": "websocket.disconnect", "code": code}
        if message["type"] == "websocket.disconnect":
            await self._reservation.aclose()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "websocket.accept":
            message = {**message, "headers": [*message.get("headers", ()), *_raw(self._headers)]}
        if not self._closed:
            await self._send(message)

    async def _hit(self) -> Outcome:
        runtime = await aready_runtime()
        may_query = may_block(runtime.config, runtime.loader.snapshot, self._caller, self._bindings)
        if may_query:
            await _close_old_connections(runtime)
        outcome = await adecide(runtime, self._caller, self._bindings)
        if needs_settling(outcome.planned.charges):
            await Reservation(runtime, outcome).aclose()
        if may_query:
            await _close_old_connections(runtime)
        return outcome

    async def _close(self, code: int, refusal: Violation) -> None:
        seconds = headers.retry_after(refusal.decision.retry_after)
        reason = f"Retry in {seconds} s" if seconds else "Not allowed"
        try:
            await self._send({"type": "websocket.close", "code": code, "reason": reason})
        except OSError:  # the client has gone
            pass
        except Exception:  # Daphne raises a bare Exception for any code from 1001 to 2999
            await self._send({"type": "websocket.close", "code": code + 3000, "reason": reason})


async def _close_old_connections(runtime: Runtime) -> None:
    """Django does this around each request, and nothing does it around a socket's decisions.

    The project's callables run on one long-lived thread, which would keep a dead connection.
    """
    await sync_to_async(runtime.close_old_connections)()


async def _refuse_handshake(
    request: ScopeRequest, send: Send, refusal: Violation, ours: Mapping[str, str]
) -> None:
    if "websocket.http.response" not in (request.scope.get("extensions") or ()):
        await send({"type": "websocket.close"})  # the server makes a 403 of it
        return
    response = cast(HttpResponse, await sync_to_async(responses.refuse)(request, refusal, None))
    headers.add_refusal(response, refusal, ours)
    start = {"status": response.status_code, "headers": _raw(response.headers)}
    await send({"type": "websocket.http.response.start", **start})
    await send({"type": "websocket.http.response.body", "body": response.content})


def _raw(fields: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in fields.items()]
