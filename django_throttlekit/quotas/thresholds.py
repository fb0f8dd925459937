"""Thresholds: noted on a locked row, and announced by whichever worker gets to them first.

A threshold that was reached waits in the database as a QuotaNotice, which outlives the worker that
made it. That row is deleted just before its signal is sent, so no signal is sent twice.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from fractions import Fraction
from typing import TYPE_CHECKING

from django.db import connections

from django_throttlekit.core.background import Pool
from django_throttlekit.core.decision import Usage
from django_throttlekit.errors import log_seldom
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.database import UNUSABLE, model, session, writing
from django_throttlekit.signals import threshold_reached

if TYPE_CHECKING:
    from django_throttlekit.models.ledger import QuotaNotice, QuotaUsage

_MAX_CLAIMS = 1000  # of one row; each grant or change of plan makes another limit


def claim(row: QuotaUsage, thresholds: Iterable[float], refused: bool) -> list[QuotaNotice]:
    """Note on the row the thresholds that it has newly reached. Gives unsaved rows for them.

    A subject who was `refused` has reached 1, although what is left may never be spent.
    """
    limit, used = row.limit + row.granted, row.used_since_reset
    gone = limit - row.remaining if row.remaining else used
    claims, notices = row.announced.split(), []
    for threshold in sorted(thresholds):
        share = str(float(threshold))  # as written: in floats, 7 is less than 0.07 of 100
        reached = gone >= Fraction(share) * limit or (refused and threshold == 1)
        if used > 0 and reached and f"{share}@{limit}" not in claims:
            claims.append(f"{share}@{limit}")
            usage = asdict(Usage(row.rate, limit, used, row.remaining, row.ends_at.timestamp()))
            del usage["credit"], usage["overage"]
            notices.append(
                model("QuotaNotice")(
                    policy=row.policy,
                    subject=row.subject,
                    threshold=threshold,
                    usage=json.dumps(usage),
                    credit=row.credit,
                    overage=row.overage,
                )
            )
    row.announced = " ".join(claims[-_MAX_CLAIMS:])
    return notices


def send_next() -> bool:
    """Announce the oldest threshold, unless another worker takes it. False if there is none."""
    with session("QuotaNotice") as notices:
        notice = notices.order_by("pk").first()
    if notice is None:
        return False
    with writing("QuotaNotice") as notices:
        taken = notices.filter(pk=notice.pk).delete()[0]
    if taken:
        # Django logs a receiver that raises, and calls the others.
        threshold_reached.send_robust(
            Policy,
            policy=notice.policy,
            subject=notice.subject,
            threshold=notice.threshold,
            usage=Usage(**json.loads(notice.usage), credit=notice.credit, overage=notice.overage),
        )
    return True


class Announcer:
    """Sends `threshold_reached` from a pool, so that a slow receiver holds up no write."""

    def __init__(self) -> None:
        self.due = False  # whether thresholds may be waiting in the database
        self._sending, self._pool = False, Pool("thresholds", 1)

    @property
    def pending(self) -> bool:
        return self.due or self._sending

    def start(self) -> None:
        if self.due and not self._sending:
            self._sending = True
            self._pool.start(self._serve)

    def _serve(self) -> None:
        self.due = False
        try:
            while send_next():
                connections.close_all()  # those that the receivers opened on this thread
        except UNUSABLE as error:
            log_seldom("announce", "Thresholds cannot be announced yet (%r).", error, every=600)
        finally:
            self._sending = False
