"""What a log can tell the engine about a request, and which policies need more."""

from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_throttlekit.policies.policy import Policy
from django_throttlekit.replay.formats import Entry


def undecidable(policy: Policy, missing_header: str = "") -> str | None:
    """Why a log cannot decide a policy, or None if it can.

    `missing_header` is the header that gives the client's address, if the log lacks it.
    """
    if policy.plan:
        return _("a log does not say which plan a client was on")
    for key in policy.keys:
        if not key.spec.is_logged(key.name):
            return _("its key (%s) is not in a log") % str(key)
    if policy.tiers:
        return _("a log does not say which tier a request was in")
    if policy.hooks:
        return _("it calls code that needs the real request or response")
    if policy.count_if and policy.count_if.login_failed:
        return _("a log does not say which logins failed")
    if policy.concurrency:
        return _("a log does not say which requests overlapped")
    if policy.parsed["max_wait"]:
        return _("a log does not say how long a request waited for a worker")
    if missing_header and any(key.kind == "ip" for key in policy.keys):
        reason = _(
            "this log lacks the header %s, which gives the client's address. Log it, or pass "
            "--logged-address if each line's address is the client's own"
        )
        return reason % missing_header
    return None


class LoggedRequest(HttpRequest):
    """As much of a request as a log gives, for keys to read as they would the real one."""

    resolver_match = None

    def __init__(self, entry: Entry, header: str) -> None:
        """`header` is the name in `META` under which proxies name the client."""
        self.method, self.path_info, self._query = entry.method, entry.path, entry.query
        self.META = {"REMOTE_ADDR": entry.peer}
        for name, logged in ("HTTP_USER_AGENT", entry.agent), ("HTTP_REFERER", entry.referer):
            if logged != "-":
                self.META[name] = logged
        if entry.forwarded and header == "HTTP_X_FORWARDED_FOR":
            # The log is the proxy's own, so add its peer, as it did before Django saw the header.
            self.META[header] = f"{entry.forwarded}, {entry.peer}"
        elif entry.forwarded:
            self.META[header] = entry.forwarded

    @property
    def GET(self) -> QueryDict:  # type: ignore[override]
        return QueryDict(self._query)
