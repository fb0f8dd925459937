import pytest
from asgiref.sync import async_to_sync
from channels.middleware import BaseMiddleware
from channels.routing import ProtocolTypeRouter, URLRouter
from channels.security.websocket import OriginValidator
from django.urls import path, re_path

from django_throttlekit.channels import RateLimitMiddleware


async def chat(scope, receive, send):
    await send({"type": "websocket.accept"})


def accepts(application, url):
    sent = []

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message["type"])

    scope = {"type": "websocket", "path": url, "client": ("203.0.113.9", 1), "headers": []}
    async_to_sync(application)(scope, receive, send)
    return sent == ["websocket.accept"]


class Slotted:
    __slots__ = ("app",)

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


def closure(app):
    async def middleware(scope, receive, send):
        await app(scope, receive, send)

    return middleware


ROOM = path("chat/<room>/", chat)
OTHER = URLRouter([path("admin/", chat)])
LAYOUTS = {
    "plain": URLRouter([ROOM]),
    "nested": URLRouter([path("chat/", URLRouter([path("<room>/", chat)]))]),
    "past a nested router": URLRouter([path("chat/", OTHER), ROOM]),
    "past a wrapped router": URLRouter([re_path("^chat/", BaseMiddleware(OTHER)), ROOM]),
    "middleware": BaseMiddleware(OriginValidator(URLRouter([ROOM]), ["*"])),
    "own middleware": Slotted(closure(URLRouter([ROOM]))),
    "middleware between routers": URLRouter([re_path("^", closure(URLRouter([ROOM])))]),
    "protocols": ProtocolTypeRouter({"http": OTHER, "websocket": URLRouter([ROOM])}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_room_has_a_counter_however_it_is_routed(configure, layout):
    configure(rooms={"rate": "1/h", "key": "url:room"})
    application = RateLimitMiddleware(LAYOUTS[layout], connect="rooms")
    assert [accepts(application, f"/chat/{room}/") for room in "aba"] == [True, True, False]
