"""A replay's results as text."""

from collections.abc import Iterator
from math import ceil
from typing import Any

from django.utils.translation import gettext as _

from django_throttlekit.policies.addresses import NOBODY, PRIVATE, parse_network

_BAR = 40


def lines(report: dict[str, Any]) -> Iterator[str]:
    if report["from"]:
        yield _("Replayed %(requests)d requests, from %(from)s to %(to)s.") % report
    else:
        yield _("The logs hold no requests.")
    if report["unreadable"]:
        facts = {"count": report["unreadable"], "where": ", ".join(report["first_unreadable"])}
        yield _("Unreadable lines: %(count)d, first at %(where)s.") % facts
    if report["late"]:
        yield _("Lines over two minutes out of order: %(late)d. They were put in order.") % report
    for policy in report["policies"]:
        rates = ", ".join(rate["rate"] for rate in policy["rates"])
        yield ""
        yield f"{policy['policy']} ({rates}{', ' + _('dry run') if policy['dry_run'] else ''})"
        yield from (f"  {line}" for line in _figures(policy))
    if report["undecidable"] or report["unmatched"]:
        yield ""
    for skipped in report["undecidable"]:
        yield _("A log cannot decide %(policy)s: %(reason)s.") % skipped
    if report["unmatched"]:
        yield _("No request met: %s.") % ", ".join(report["unmatched"])


def _figures(policy: dict[str, Any]) -> Iterator[str]:
    sentence = _(
        "Would deny %(denied)d of %(requests)d requests, "
        "from %(clients_denied)d of %(clients)d clients."
    )
    yield sentence % policy
    if policy["ban"] and policy["denied"]:
        sentence = _(
            "Going over would also ban a client for %(ban)s. "
            "No figure here includes the requests that a ban would refuse."
        )
        yield sentence % policy
    if policy["clients"] == 1 and any(_is_local(c["subject"]) for c in policy["worst"]):
        yield _("One local address made every request. If it is a proxy, replay the proxy's log.")
    for client in policy["worst"]:
        facts = {**client, "peak": ", ".join(map(str, client["peaks"]))}
        denied = _("%(denied)d of %(requests)d denied, peak %(peak)s") % facts
        yield f"  {client['subject']:<28} {denied}"
    for rate in policy["rates"]:
        yield _("Clients by their peak per %s:") % rate["rate"].partition("/")[2]
        most = max(row["clients"] for row in rate["histogram"])
        for row in rate["histogram"]:
            span = str(row["to"]) if row["from"] >= row["to"] else f"{row['from']}-{row['to']}"
            bar = "#" * ceil(row["clients"] * _BAR / most)
            yield f"  {span:>13} {bar:<{_BAR}} {row['clients']}"
        yield _("%(spares_99)s would spare 99%% of clients, and %(spares_99_9)s 99.9%%.") % rate


def _is_local(subject: str) -> bool:
    first = subject.partition("+")[0]
    try:
        return any(map(parse_network(first.removeprefix("ip:")).overlaps, PRIVATE))
    except ValueError:
        return first == NOBODY.subject
