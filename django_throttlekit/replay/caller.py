"""What a log can tell the engine about a request, and which policies need more."""

from django.core.exceptions import TooManyFieldsSent
from django.http import QueryDict
from django.utils.translation import gettext as _

from django_throttlekit.engine.caller import Caller
from django_throttlekit.policies.addresses import Addressing
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.replay.formats import Entry
from django_throttlekit.web import urls


def undecidable(policy: Policy, missing_header: str = "") -> str | None:
    """Why a log cannot decide a policy, or None if it can.

    `missing_header` is the header that gives the client's address, if the log lacks it.
    """
    if policy.plan:
        return _("a log does not say which plan a client was on")
    for key in policy.keys:
        if not key.is_logged:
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


class LogCaller(Caller):
    """As much of a request as a log gives."""

    def __init__(self, addressing: Addressing, entry: Entry) -> None:
        self.addressing, self.method, self._entry = addressing, entry.method, entry
        meta = {"REMOTE_ADDR": entry.peer}
        if entry.forwarded and addressing.header == "HTTP_X_FORWARDED_FOR":
            # The log is the proxy's own, so add its peer, as it did before Django saw the header.
            meta[addressing.header] = f"{entry.forwarded}, {entry.peer}"
        elif entry.forwarded:
            meta[addressing.header] = entry.forwarded
        self.client = addressing.client(meta)

    def value(self, key: Key) -> object:
        read = key.spec.from_log
        return read(self, key.name) if read else None

    def header(self, name: str) -> str | None:
        logged = self._entry.agent if name == "user-agent" else self._entry.referer
        return None if logged == "-" else logged

    def query_parameter(self, name: str) -> object:
        try:
            return QueryDict(self._entry.query).get(name)
        except TooManyFieldsSent:
            return None

    def url_pattern(self) -> str | None:
        return urls.route_at(self._entry.path)

    def url_argument(self, name: str) -> str | None:
        return urls.argument(urls.resolve(self._entry.path), name)
