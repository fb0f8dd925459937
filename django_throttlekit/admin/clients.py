"""One page for a client: whether they are refused, why, and what can be done about it."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from django_throttlekit import models
from django_throttlekit.admin.base import SinglePage, page_url, policy_label, subject_links
from django_throttlekit.admin.client_actions import ACTIONS, Action, add_to_history, history_of
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import states
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.support import client_status, clients
from django_throttlekit.support.client_status import ClientStatus, wait_until
from django_throttlekit.support.clients import ClientProfile
from django_throttlekit.support.names import names
from django_throttlekit.support.targets import Target, network_in

_DENIALS, _PERIODS, _OVERRIDES, _GRANTS = 10, 24, 50, 50  # the most rows of each table


def _url(target: Target) -> str:
    return "?" + urlencode({field: text for field, text in target._asdict().items() if text})


def _is_in_use(key: Target) -> bool:
    """Whether anything is stored about a key's value, or any limit is counting it."""
    if clients.is_known(key):
        return True
    status = client_status.of(client := clients.load(key))
    reasons = [reason.subject for reason in status.reasons]
    counted = [usage.subject for usage in status.usage if usage.used]
    return client.denials().exists() or any(map(client.owns, (*reasons, *counted)))


@admin.register(models.Client)
class ClientAdmin(SinglePage):
    template = "throttlekit/admin/client.html"

    def respond(self, request: HttpRequest) -> HttpResponse:
        if "q" in request.POST:  # by POST, which keeps a key's value out of access logs
            return self._search(request, request.POST["q"].replace("\0", "").strip())
        if "subject" not in request.GET:
            return self.render(request)
        try:
            client = clients.load(Target(request.GET["subject"], request.GET.get("alias", "")))
        except ValueError as error:
            return self.render(request, problem=error)
        if request.method != "POST":
            return self._page(request, client, {})
        kind = ACTIONS.get(name := request.POST.get("do", ""))
        if not (kind and kind.is_open_to(request.user)):
            raise PermissionDenied
        form = kind(client, request.user, request.POST)
        if form.is_valid() and self._run(request, form):
            return HttpResponseRedirect(_url(client.target))
        return self._page(request, client, {name: form})

    def _search(self, request: HttpRequest, text: str) -> HttpResponse:
        found = clients.find(text) if text else []
        if len(found) == 1:
            if found[0].alias and not _is_in_use(found[0]):
                return self.render(request, unknown_key=_url(found[0]))
            return HttpResponseRedirect(_url(found[0]))
        named = names(target.subject for target in found)
        return self.render(request, choices=[(_url(t), named[t.subject], t.subject) for t in found])

    def _run(self, request: HttpRequest, form: Action) -> bool:
        try:
            done = form.run()
        except (ValueError, ValidationError) as error:
            form.add_error(None, getattr(error, "messages", None) or str(error))
            return False
        if done.changed:
            add_to_history(request, form.client.subject, done.words)
        if done.added:
            self.log_addition(request, done.added, done.words)
        if done.deleted:
            self.log_deletions(request, [done.deleted])  # type: ignore[arg-type]
        still = client_status.of(form.client).still_refused() if form.frees else []
        level = messages.SUCCESS if done.changed and not still else messages.WARNING
        messages.add_message(request, level, " ".join([done.words, *still]))
        for warning in done.warnings:
            messages.warning(request, warning)
        return True

    def _page(
        self, request: HttpRequest, client: ClientProfile, bound: dict[str, Action]
    ) -> HttpResponse:
        status = client_status.of(client)
        forms: dict[str, Any] = {
            name: bound[name] if name in bound else kind(client, request.user)
            for name, kind in ACTIONS.items()
            if kind.is_open_to(request.user)
        }
        own = [
            u for u in status.usage if u.is_quota and u.subject in {client.subject, *status.shared}
        ]
        if own and "grant" in forms:
            with_quota = dict.fromkeys(usage.policy.name for usage in own)
            forms["grant"].fields["policy"].widget.choices = [(name, name) for name in with_quota]
        elif "grant" not in bound:
            forms.pop("grant", None)
        return self.render(
            request,
            title=client.name,
            client=client,
            status=status,
            sentences=status.sentences(),
            forms=forms,
            history=history_of(client.subject),
            all_denials=page_url(request, "denial", q=" ".join(client.target).strip()),
            may_open_overrides=page_url(request, "override"),
            **_tables(request, status),
        )


def _tables(request: HttpRequest, status: ClientStatus) -> dict[str, object]:
    client, denials = status.client, status.denials[:_DENIALS]
    periods = list(quotas.periods(client.subjects)[:_PERIODS])
    grants = sorted(quotas.grants(status.billed_as), key=lambda each: not each.left)[:_GRANTS]
    related = editing.covering(
        [*client.targets, *(Target(reason.subject) for reason in status.reasons)]
    )
    if client.user or network_in(client.subject):  # also those on a part of the client
        related |= models.Override.objects.filter(editing.search(client.subject))
    rules = list(related.order_by("-pk")[:_OVERRIDES])
    parts = client.subject.split("+") if "+tenant:" not in client.subject else []
    rows: list[Any] = [*status.usage, *status.lockouts, *denials, *rules]
    rows += (each.grant for each in grants)
    addresses = [f"ip:{denial.ip}" for denial in denials if denial.ip]
    links = subject_links(
        request, {*(row.subject for row in rows), *parts, *addresses}, client.typed
    )
    return {
        "parts": [links[part] for part in parts] if len(parts) > 1 else [],
        "usage": [(u, links[u.subject], u.ends and wait_until(u.ends)) for u in status.usage],
        "lockouts": [(reason, links[reason.subject]) for reason in status.lockouts],
        "overrides": [
            (row, links[row.subject], state, row.expires_at and editing.showable(row.expires_at))
            for row, state in zip(rules, states(rules), strict=True)
        ],
        "grants": [(made, left, links[made.subject]) for made, left in grants],
        "periods": periods,
        "denials": [
            (row, policy_label(row.policy), links[row.subject], links.get(f"ip:{row.ip}", ""))
            for row in denials
        ],
    }
