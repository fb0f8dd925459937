import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from uuid import UUID, uuid4

from django.contrib.auth.decorators import login_required
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from django_throttlekit import limiter, ratelimit
from library.catalogue import BOOKS
from library.plans import TOP_UP, plan_name


def home(request: HttpRequest) -> HttpResponse:
    order = {"top_up": TOP_UP, "order": uuid4()}
    return render(request, "library/home.html", {**_account(request), **order})


def usage(request: HttpRequest) -> HttpResponse:
    return render(request, "library/usage.html", _account(request))


def _account(request: HttpRequest) -> dict[str, object]:
    meters = [
        (label, each, datetime.fromtimestamp(each.reset_at, UTC))
        for policy, label in (("api", "API calls"), ("words", "Words read"))
        for each in limiter.usage(policy, request)
    ]
    return {"plan": plan_name(request.user), "meters": meters}


@require_POST
@login_required
def top_up(request: HttpRequest) -> HttpResponse:
    """A real site grants from its payment provider's webhook. One reference grants only once."""
    try:
        order = UUID(request.POST.get("order", ""))
    except ValueError:
        raise BadRequest("The order is missing.") from None
    limiter.grant("words", request.user, TOP_UP, reference=str(order), lasting=True)
    return redirect(reverse("home", fragment="usage"))


@ratelimit(policy="words", cost=20)
def read(request: HttpRequest) -> StreamingHttpResponse:
    """Reserves 20 words, and is charged for those that it sends."""
    books = random.sample(BOOKS, random.randint(3, 6))
    text = " ".join(f"{book['title']} came out in {book['year']}." for book in books)

    def words() -> Iterator[str]:
        sent = 0
        try:
            for word in text.split():
                sent += 1
                yield f"{word} "
                time.sleep(0.04)
        finally:  # also when the reader leaves
            limiter.settle("words", request, sent)

    return StreamingHttpResponse(words(), content_type="text/plain; charset=utf-8")


@ratelimit("5/10s", tiers={"user": "10/10s"}, group="suggest")
def suggest(request: HttpRequest) -> HttpResponse:
    return JsonResponse(random.choice(BOOKS))


@ratelimit("2/s", algorithm="token_bucket", burst=8, group="search")
async def search(request: HttpRequest) -> HttpResponse:
    words = request.GET.get("q", "").casefold()
    return JsonResponse({"found": [b["title"] for b in BOOKS if words in b["title"].casefold()]})


def health(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok")
