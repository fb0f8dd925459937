"""The cookie by which a browser shows that it has signed in to an account.

It holds a pass for each of the last few accounts: a time, a random ID, and a signature over those
and the account. The account itself is not in it.
"""

import re
import secrets
from contextlib import suppress
from typing import NamedTuple

from django.conf import settings
from django.core.signing import BadSignature, Signer
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.utils.cache import get_max_age

from django_throttlekit.logins.account_state import BROWSER_AGE
from django_throttlekit.web import current_request

COOKIE = "throttlekit_device"
MAX_PASSES = 10
_ISSUED = "_throttlekit_device"  # on a request: the cookie for its response
_PASS = re.compile(r"\d{1,16}-[0-9a-f]{16}:[\w-]{43}", re.ASCII)


class Pass(NamedTuple):
    issued: int
    id: str
    text: str


def find(cookie: str, account: str) -> Pass | None:
    """The pass for this account, of whatever age."""
    for text in _passes(cookie):
        with suppress(BadSignature):
            issued, browser = _signer(account).unsign(text).split("-")
            return Pass(int(issued), browser, text)
    return None


def cookie_of(request: HttpRequest) -> str:
    """The cookie that a request brought, with any passes that it has earned since."""
    return str(vars(request).get(_ISSUED) or getattr(request, "COOKIES", {}).get(COOKIE, ""))


def issue(request: HttpRequest, account: str, now: int) -> None:
    """Give the browser a new pass. The middleware puts the cookie on this request's response."""
    cookie = cookie_of(request)
    old = find(cookie, account)
    others = [text for text in _passes(cookie) if not (old and text == old.text)]
    new = _signer(account).sign(f"{now}-{secrets.token_hex(8)}")
    vars(request)[_ISSUED] = ".".join([new, *others][:MAX_PASSES])
    current_request.on_response(request, _set)


def _passes(cookie: str) -> list[str]:
    return list(filter(_PASS.fullmatch, cookie.split(".", MAX_PASSES)[:MAX_PASSES]))


def _signer(account: str) -> Signer:
    return Signer(salt=f"django_throttlekit.device {account}", algorithm="sha256")


def _set(request: HttpRequest, response: HttpResponseBase) -> None:
    if _may_be_cached(request, response):
        return
    response.set_cookie(
        COOKIE,
        cookie_of(request),
        max_age=BROWSER_AGE // 1000,
        domain=settings.SESSION_COOKIE_DOMAIN,
        secure=settings.SESSION_COOKIE_SECURE or request.is_secure(),
        httponly=True,
        samesite=settings.SESSION_COOKIE_SAMESITE or None,
    )


def _may_be_cached(request: HttpRequest, response: HttpResponseBase) -> bool:
    """A shared cache would hand the cookie to strangers."""
    directives = {word.strip().lower() for word in response.get("Cache-Control", "").split(",")}
    if directives & {"private", "no-store"}:
        return False
    fresh = get_max_age(response) or any(x.startswith(("public", "s-maxage")) for x in directives)
    return request.method in ("GET", "HEAD") or bool(fresh) or response.has_header("Expires")
