from datetime import timedelta
from typing import Any

from django.db import migrations, models
from django.db.models import F


def fill_in(apps: Any, schema_editor: Any) -> None:
    """Record what periods have spent of their grants, and keep those of keys for 90 days."""
    usages = apps.get_model("django_throttlekit", "QuotaUsage").objects
    usages = usages.using(schema_editor.connection.alias)
    usages.filter(granted__gt=0).update(takes_credit=True)
    for row in usages.filter(granted__gt=0, used_since_reset__gt=F("limit")).iterator():
        spent = min(row.used_since_reset - row.limit, row.granted)
        lapses_at = round(row.ends_at.timestamp() * 1000)
        usages.filter(pk=row.pk).update(lapsing_spent={str(lapses_at): spent})
    of_keys = usages.exclude(subject__startswith="ip:").exclude(subject__contains="+ip:")
    of_keys.filter(keep_until=F("ends_at")).update(keep_until=F("ends_at") + timedelta(days=90))


class Migration(migrations.Migration):
    dependencies = [
        ("django_throttlekit", "0007_bans_and_shedding"),
    ]

    operations = [
        migrations.AddField(
            model_name="ledgermark",
            name="waiting",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="quotagrant",
            name="lasting",
            field=models.BooleanField(db_default=False, default=False, verbose_name="lasting"),
        ),
        migrations.AddField(
            model_name="quotagrant",
            name="revoked",
            field=models.BigIntegerField(db_default=0, default=0, verbose_name="revoked"),
        ),
        migrations.AddField(
            model_name="quotanotice",
            name="credit",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="quotanotice",
            name="overage",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="covered",
            field=models.BigIntegerField(db_default=0, default=0, editable=False),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="credit_returned",
            field=models.BigIntegerField(db_default=0, default=0, editable=False),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="lapsing_spent",
            field=models.JSONField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="lasting_before_reset",
            field=models.BigIntegerField(db_default=0, default=0, editable=False),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="lasting_spent",
            field=models.BigIntegerField(db_default=0, default=0, editable=False),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="overage",
            field=models.BigIntegerField(db_default=0, default=0, verbose_name="overage"),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="overage_limit",
            field=models.BigIntegerField(db_default=0, default=0, verbose_name="overage allowed"),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="rated_at",
            field=models.DateTimeField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="takes_credit",
            field=models.BooleanField(db_default=False, default=False, editable=False),
        ),
        migrations.AddField(
            model_name="quotausage",
            name="withdrawn",
            field=models.BigIntegerField(db_default=0, default=0, editable=False),
        ),
        migrations.RunPython(
            fill_in, migrations.RunPython.noop, hints={"model_name": "quotausage"}
        ),
    ]
