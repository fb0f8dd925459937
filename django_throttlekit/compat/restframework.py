"""Our uses of DRF's private parts. This imports nothing of DRF, which is optional."""

from django.http import HttpRequest


def plain_request(request: HttpRequest) -> HttpRequest:
    """Django's request, given that or DRF's. DRF's tutorial uses this name, but it is private."""
    plain: HttpRequest = vars(request).get("_request", request)
    return plain


def parsed_data(request: HttpRequest) -> object:
    """What DRF has made of the body. Reading `request.data` would parse it if it has not."""
    return vars(request).get("_full_data")


def drf_class(view: object) -> type | None:
    """The class behind a DRF view, given that or what `as_view()` made of it."""
    cls = view if isinstance(view, type) else getattr(view, "cls", None)
    return cls if hasattr(cls, "check_throttles") else None
