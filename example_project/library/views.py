import random

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from django_throttlekit import ratelimit
from library.catalogue import BOOKS
from library.plans import plan_of


def home(request: HttpRequest) -> HttpResponse:
    return render(request, "library/home.html", {"plan": plan_of(request)})


@ratelimit("5/10s", group="suggest")
def suggest(request: HttpRequest) -> HttpResponse:
    return JsonResponse(random.choice(BOOKS))


@ratelimit("2/s", algorithm="token_bucket", burst=8, group="search")
async def search(request: HttpRequest) -> HttpResponse:
    words = request.GET.get("q", "").casefold()
    return JsonResponse({"found": [b["title"] for b in BOOKS if words in b["title"].casefold()]})


def health(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok")
