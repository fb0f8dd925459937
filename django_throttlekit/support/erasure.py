"""Erasing what is stored about a client."""

import re
import time
from collections.abc import Iterator
from functools import partial, reduce
from operator import or_

from django.apps import apps
from django.db import router, transaction
from django.db.models import Min, Q
from django.utils.translation import gettext as _

from django_throttlekit.audit import summaries
from django_throttlekit.models import Denial, Override
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.support.clients import ClientProfile

SECOND_PASS = 3.0  # seconds, within which workers write the denials and charges that they hold


def at_stake(client: ClientProfile) -> Iterator[str]:
    """A sentence for each thing that an erasure would give to the client, or take from them."""
    theirs = {subject for name in client.subjects for subject in quotas.including(name)}
    for row in quotas.present(theirs).filter(used__gt=0):
        sentence = _("Under “%(policy)s”, it forgets the %(used)d used in the present period.")
        yield sentence % {"policy": row.policy, "used": row.used}
    if credit := quotas.unspent(theirs):
        yield _("It takes away %d of unspent credit.") % credit


def erase(client: ClientProfile) -> str:
    """Delete a client's rows and history, and say how many rows went.

    Once that is committed, this waits a moment and deletes what workers have written meanwhile.
    """
    erased = _delete_rows(client)
    _delete_history(client)
    transaction.on_commit(partial(_second_pass, client), router.db_for_write(Denial))
    sentence = _(
        "Erased. Rows of denials: %(denials)d. Overrides: %(overrides)d. "
        "Periods of quotas: %(periods)d. Windows, penalties and login marks lapse by themselves."
    )
    return sentence % erased


def _second_pass(client: ClientProfile) -> None:
    time.sleep(SECOND_PASS)
    _delete_rows(client)


def _delete_rows(client: ClientProfile) -> dict[str, int]:
    denials = client.denials().order_by()
    candidates = _mentioning(client, "subject") | Q(alias__in=client.subjects)
    overrides = [
        row.pk
        for row in Override.objects.filter(candidates)
        if client.owns(row.subject) or row.alias in client.subjects
    ]
    with transaction.atomic(denials.db):
        if first := denials.aggregate(first=Min("minute"))["first"]:
            summaries.forget(first)
        return {
            "denials": denials.delete()[0],
            "overrides": Override.objects.filter(pk__in=overrides).delete()[0],
            "periods": sum(map(quotas.erase, client.subjects)),
        }


def _delete_history(client: ClientProfile) -> None:
    """Delete the entries of the admin's log, on any page of ours, that name the client."""
    if not apps.is_installed("django.contrib.admin"):
        return
    log = apps.get_model("admin", "LogEntry").objects
    fields = "object_repr", "change_message"
    ours = log.filter(_mentioning(client, *fields), content_type__app_label="django_throttlekit")
    theirs = [
        pk
        for pk, *texts in ours.values_list("pk", *fields)
        if any(map(client.owns, re.findall(r"\S*[^\s.,]", " ".join(texts))))
    ]
    log.filter(pk__in=theirs).delete()


def _mentioning(client: ClientProfile, *fields: str) -> Q:
    """A first sieve, which lets through user:42 as well as user:4."""
    tests = (Q(**{f"{field}__contains": name}) for field in fields for name in client.subjects)
    return reduce(or_, tests)
