"""What can be done with the denials that an operator has selected."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import Page
from django_throttlekit.admin.client_actions import add_to_history
from django_throttlekit.audit import denial_search, export
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY
from django_throttlekit.models import Denial
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import states
from django_throttlekit.policies import subjects
from django_throttlekit.support import client_status, clients, resets
from django_throttlekit.support.names import names
from django_throttlekit.support.targets import Target, of_subject

MAX_ACTED_ON = 1000
_MAX_CHECKED = 10  # after a reset, so many clients are looked at for what still refuses them
_NAMES_AT_ONCE = 500


class DenialActions(Page):
    actions = ["reset_subjects", "block_subjects", "export_csv"]

    def has_reset_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.reset_subject"))

    def has_block_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.add_override"))

    def has_export_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.export_denial"))

    def _chosen(self, request: HttpRequest, queryset: Any) -> list[Denial]:
        chosen = list(queryset[: MAX_ACTED_ON + 1])
        if len(chosen) <= MAX_ACTED_ON:
            return chosen
        messages.error(request, gettext("Select at most %d denials.") % MAX_ACTED_ON)
        return []

    @admin.action(description=_("Reset the subjects' counters"), permissions=["reset"])
    def reset_subjects(self, request: HttpRequest, queryset: Any) -> None:
        chosen = self._chosen(request, queryset)
        for policy in {denial.policy for denial in chosen}:
            pairs = {(row.subject, row.counters) for row in chosen if row.policy == policy}
            if resets.reset(pairs, policy) is None:
                messages.error(request, resets.STORE_DOWN)
                return
            for subject in {subject for subject, _counters in pairs}:
                words = gettext("Reset their counters under the policy “%s”.") % policy
                add_to_history(request, subject, words)
        if count := len({denial.subject for denial in chosen}):
            messages.success(
                request, ngettext("Reset %d subject.", "Reset %d subjects.", count) % count
            )
        for sentences in _still_refused(chosen):
            messages.warning(request, sentences)

    @admin.action(description=_("Block the subjects for a day"), permissions=["block"])
    def block_subjects(self, request: HttpRequest, queryset: Any) -> None:
        blocks, end = [], moment(clock.now() + DAY)
        note = gettext("Blocked from the list of denials.")
        for subject in sorted({denial.subject for denial in self._chosen(request, queryset)}):
            try:
                of_subject("" if subject == subjects.GLOBAL else subject)
                block, created = editing.put(Target(subject), "block", expires_at=end, note=note)
            except (ValueError, ValidationError):
                words = gettext("%s stands for many clients, and is left alone.")
                messages.warning(request, words % subject)
                continue
            blocks.append(block)
            (self.log_addition if created else self.log_change)(request, block, note)
            add_to_history(request, subject, note)
        count = 0
        for block, state in zip(blocks, states(blocks), strict=True):
            if state.code == "in_force":
                count += 1
            else:
                words = gettext("The block on %s is saved, but refuses nobody.") % block.subject
                messages.warning(request, " ".join([words, *state.notes]))
        if count:
            messages.success(
                request, ngettext("Blocked %d subject.", "Blocked %d subjects.", count) % count
            )

    @admin.action(description=_("Export as CSV"), permissions=["export"])
    def export_csv(self, request: HttpRequest, queryset: Any) -> StreamingHttpResponse:
        chunks = export.csv_chunks([*denial_search.FIELDS, "name"], _records(queryset))
        disposition = {"Content-Disposition": 'attachment; filename="denials.csv"'}
        return StreamingHttpResponse(chunks, export.CONTENT_TYPE, headers=disposition)


def _records(queryset: Any) -> Iterator[list[object]]:
    """Each row's `FIELDS`, with its user by name, and then its subject's name."""
    coming = queryset.iterator()
    while batch := list(islice(coming, _NAMES_AT_ONCE)):
        named = names(
            subject for row in batch for subject in (row.subject, denial_search.user_of(row))
        )
        for row in batch:
            cells = {field: getattr(row, field) for field in denial_search.FIELDS}
            yield [
                *{**cells, "user": named[denial_search.user_of(row)]}.values(),
                named[row.subject],
            ]


def _still_refused(chosen: list[Denial]) -> Iterator[str]:
    people = list(
        dict.fromkeys(denial_search.user_of(denial) or denial.subject for denial in chosen)
    )
    for subject in people[:_MAX_CHECKED]:
        try:
            after = client_status.of(clients.load(Target(subject)))
        except ValueError:  # the row of denials for which there was no room
            continue
        if after.reasons or after.lockouts:
            yield " ".join(after.sentences())
    if len(people) > _MAX_CHECKED:
        yield gettext("A block or another limit may still hold some. Each client's page says so.")
