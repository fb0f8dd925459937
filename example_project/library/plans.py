from django.http import HttpRequest


def plan_of(request: HttpRequest) -> str:
    """The request's tier. Members of the group "pro" get the pro rates."""
    return "pro" if request.user.groups.filter(name="pro").exists() else "free"
