"""Runs the recipes of the pages on quotas, reservations and tasks, as they are printed."""

import hmac
import json
import sys
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from celery import Celery
from celery.exceptions import Retry
from django.apps import AppConfig, apps
from django.core.management import call_command
from django.db import connection
from django.test import AsyncClient
from rest_framework.authtoken.models import Token

from django_throttlekit import limiter
from django_throttlekit.models import Denial, QuotaUsage
from django_throttlekit.signals import threshold_reached
from tests.quotas.test_operations import run as command
from tests.support import statuses
from tests.support.samples import load, run, samples

QUOTAS, RESERVATIONS = "docs/quotas.md", "docs/reservations.md"


@pytest.fixture
def organisations(recipe, transactional_db, settings, monkeypatch, tmp_path):
    """The recipe's model, with its tables, in an app that is gone afterwards."""
    config = type("Config", (AppConfig,), {"label": "myapp", "path": tmp_path})("sample", None)
    monkeypatch.setitem(apps.all_models, "myapp", {})
    config.apps, config.models = apps, apps.all_models["myapp"]
    apps.app_configs["myapp"] = config
    blocks = recipe("From webhooks to an invoice", QUOTAS)
    (tmp_path / "usage.html").write_text(blocks["html"])
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    model = sys.modules["myapp.models"].Organisation
    with connection.schema_editor() as editor:
        editor.create_model(model)
    yield model.objects
    with connection.schema_editor() as editor:
        editor.delete_model(model)
    threshold_reached.disconnect(sys.modules["myapp.billing"].warn)
    del apps.app_configs["myapp"]
    apps.clear_cache()


def test_an_organisation_goes_from_a_subscription_to_an_invoice(
    organisations, mount, client, settings, django_user_model, mailoutbox, clock
):
    views, settings.PAYMENT_SECRET = sys.modules["myapp.views"], "secret"
    mount(usage=views.usage, webhook=views.webhook)
    org = organisations.create(email="owner@example.com")
    ada, ben = (org.members.create(username=name) for name in ("ada", "ben"))

    def calls(user, count):
        token = Token.objects.get_or_create(user=user)[0]
        return statuses(client, "/api/", count, headers={"Authorization": f"Token {token}"})

    def send(kind, secret=b"secret", **event):
        body = json.dumps({"type": kind, "organisation": org.pk, **event})
        headers = {"Signature": hmac.new(secret, body.encode(), "sha256").hexdigest()}
        return client.post("/webhook/", body, "application/json", headers=headers).status_code

    assert calls(ada, 1) == [429]
    assert send("subscription", calls=10, overage=0, billing_date="2026-03-07") == 204
    assert calls(ada, 7) + calls(ben, 4) == [200] * 10 + [429]
    assert [(mail.subject, mail.body, mail.to) for mail in mailoutbox] == [
        ("80% of your plan is used", "You have made 8 of this month's 10 calls.", [org.email])
    ]
    secrets = b"guess", b"secret", b"secret"
    assert [send("top_up", each, payment="inv-7", calls=5) for each in secrets] == [403, 204, 204]
    assert statuses(client, "/api/", 11) == [200] * 10 + [429]
    client.force_login(ada)
    assert "10/month: 10 used, 5 left until Feb. 7, 2027" in client.get("/usage/").text
    assert calls(ben, 6) == [200] * 5 + [429]
    assert QuotaUsage.objects.get().ends_at.date() == date(2027, 2, 7)
    granted = command("grant 1000 --policy api --user ada --reference gift --lasting")
    assert f"myapp.organisation:{org.pk} has 1000 of credit" in granted
    assert "15 used, 1005 granted" in command("usage --user ben")
    assert "Took back 1000" in command("revoke gift --policy api --user ben")

    send("top_up", payment="inv-8", calls=9)
    send("subscription", calls=20, overage=6, billing_date="2027-01-15")
    assert "20/month: 0 used, 29 left until Feb. 15, 2027" in client.get("/usage/").text
    assert calls(ada, 22) == [200] * 22
    assert [send("refund", payment="inv-8") for _ in range(2)] == [204, 204]
    assert calls(ben, 7) == [200] * 6 + [429]

    clock.set(march := datetime(2027, 3, 1, 1, tzinfo=UTC))
    lines = sys.modules["myapp.billing"].invoice_lines(march.replace(month=2), march)
    assert list(lines) == [(org, 6)]
    exported = command("usage --policy api --period 2027-01 --json")
    assert [(row["used"], row["overage"]) for row in exported] == [(28, 6), (15, 0)]


def test_the_first_samples_of_the_page_on_quotas(plans, org, capsys):
    [plan], [credit] = (samples(QUOTAS, heading).values() for heading in ("Plans", "Credit"))
    plans["now"] = load(plan).plan_of(SimpleNamespace(billing_date=date(2026, 3, 1)))
    exec(credit, {"org": org})
    assert capsys.readouterr().out == "0 1200 200 0\n"


def test_the_commands_of_the_page_on_quotas(plans, django_user_model):
    ada = django_user_model.objects.create(username="ada")
    run(samples(QUOTAS, "The command")["sh"])
    assert limiter.usage("api", ada)[0].limit == 1010


def test_a_streamed_answer_pays_for_its_tokens(recipe, mount, admin_user, clock):
    async def stream(prompt):
        for _ in range(int(prompt)):
            yield "x"

    async def ask(prompts):
        await (client := AsyncClient()).aforce_login(admin_user)
        for prompt in prompts:
            response = await client.post("/answer/", {"prompt": prompt})
            yield len([part async for part in response]) if response.streaming else response

    async def answers():
        return [answer async for answer in ask([30, 1200, 1200, 1])]

    sys.modules["myapp"].model = SimpleNamespace(stream=stream)
    recipe("A token budget on a streamed answer", RESERVATIONS)
    mount(answer=sys.modules["myapp.views"].answer)
    *lengths, refusal = async_to_sync(answers)()
    assert (lengths, refusal.status_code) == ([30, 1200, 1200], 429)
    assert QuotaUsage.objects.get().used == 2430


def test_tasks_and_a_command_share_a_partners_pace(recipe, db, clock, naps):
    sent = []
    sys.modules["myapp"].partner = SimpleNamespace(send=lambda order: sent.append(clock.ms))
    with Celery(broker="memory://", fixups=[]):
        recipe("Pacing calls to a partner", "docs/tasks.md")
        task = sys.modules["myapp.tasks"].send_order
        for order in range(45):
            task(order)
        command = sys.modules["myapp.management.commands.send_orders"].Command()
        call_command(command, *map(str, range(15)))
        assert len(sent) == 60
        assert min(later - at for at, later in zip(sent, sent[10:], strict=False)) >= 1000
        assert sent[-1] - sent[0] < 5200
        assert not Denial.objects.exists()

        call_command("throttlekit", "block", "--subject=global", "--for=1h")
        task.push_request(id="1", args=[1], called_directly=False)
        with pytest.raises(Retry):
            task.run(1)
