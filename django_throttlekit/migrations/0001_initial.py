from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Counter",
            fields=[
                ("name", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("expires", models.BigIntegerField(db_index=True)),
                ("state", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Override",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("block", "Block"),
                            ("allow", "Allow"),
                            ("rate", "Give another rate"),
                        ],
                        max_length=8,
                        verbose_name="action",
                    ),
                ),
                (
                    "subject",
                    models.CharField(db_index=True, max_length=200, verbose_name="subject"),
                ),
                ("alias", models.CharField(blank=True, editable=False, max_length=64)),
                ("policy", models.CharField(blank=True, max_length=200, verbose_name="policy")),
                ("rate", models.CharField(blank=True, max_length=500, verbose_name="rate")),
                ("expires_at", models.DateTimeField(blank=True, null=True, verbose_name="expires")),
                ("note", models.TextField(blank=True, verbose_name="note")),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="created")),
            ],
            options={
                "verbose_name": "override",
                "verbose_name_plural": "overrides",
            },
        ),
        migrations.CreateModel(
            name="StoredPolicy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True, verbose_name="name")),
                ("enabled", models.BooleanField(default=True, verbose_name="enabled")),
                ("rate", models.CharField(blank=True, max_length=500, verbose_name="rate")),
                ("key", models.JSONField(blank=True, null=True, verbose_name="key")),
                (
                    "algorithm",
                    models.CharField(blank=True, max_length=32, verbose_name="algorithm"),
                ),
                (
                    "burst",
                    models.PositiveBigIntegerField(blank=True, null=True, verbose_name="burst"),
                ),
                (
                    "buckets",
                    models.PositiveIntegerField(blank=True, null=True, verbose_name="buckets"),
                ),
                (
                    "cost",
                    models.PositiveBigIntegerField(blank=True, null=True, verbose_name="cost"),
                ),
                ("method", models.JSONField(blank=True, null=True, verbose_name="method")),
                ("paths", models.JSONField(blank=True, null=True, verbose_name="paths")),
                ("views", models.JSONField(blank=True, null=True, verbose_name="views")),
                ("exclude", models.JSONField(blank=True, null=True, verbose_name="exclude")),
                ("tiers", models.JSONField(blank=True, null=True, verbose_name="tiers")),
                ("dry_run", models.BooleanField(blank=True, null=True, verbose_name="dry run")),
                ("count_if", models.JSONField(blank=True, null=True, verbose_name="count if")),
                ("penalty", models.CharField(blank=True, max_length=64, verbose_name="penalty")),
                (
                    "concurrency",
                    models.PositiveIntegerField(blank=True, null=True, verbose_name="concurrency"),
                ),
                (
                    "on_store_error",
                    models.CharField(blank=True, max_length=16, verbose_name="on store error"),
                ),
            ],
            options={
                "verbose_name": "policy",
                "verbose_name_plural": "policies",
            },
        ),
        migrations.CreateModel(
            name="Denial",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("policy", models.CharField(max_length=200, verbose_name="policy")),
                ("subject", models.CharField(max_length=200, verbose_name="subject")),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("denied", "Denied"),
                            ("blocked", "Blocked"),
                            ("dry_run", "Dry run"),
                            ("flagged", "Flagged for the view"),
                            ("unavailable", "Store down"),
                        ],
                        max_length=16,
                        verbose_name="outcome",
                    ),
                ),
                ("minute", models.DateTimeField(editable=False, verbose_name="time")),
                ("count", models.PositiveBigIntegerField(default=1, verbose_name="count")),
                ("first_at", models.DateTimeField(verbose_name="first")),
                ("last_at", models.DateTimeField(verbose_name="last")),
                ("ip", models.CharField(blank=True, max_length=45, verbose_name="address")),
                ("user", models.CharField(blank=True, max_length=200, verbose_name="user")),
                ("method", models.CharField(blank=True, max_length=16, verbose_name="method")),
                ("route", models.CharField(blank=True, max_length=300, verbose_name="route")),
                ("rate", models.CharField(blank=True, max_length=64, verbose_name="limit reached")),
                ("digest", models.CharField(blank=True, editable=False, max_length=64)),
                ("counters", models.CharField(blank=True, editable=False, max_length=200)),
            ],
            options={
                "verbose_name": "denial",
                "verbose_name_plural": "denials",
                "permissions": [
                    ("reset_subject", "Can reset a subject's counters"),
                    ("export_denial", "Can export denials"),
                ],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["minute", "id"], name="throttlekit_denial_minute"),
                    models.Index(fields=["policy", "minute"], name="throttlekit_denial_policy"),
                    models.Index(fields=["ip"], name="throttlekit_denial_ip"),
                    models.Index(fields=["user"], name="throttlekit_denial_user"),
                    models.Index(fields=["digest"], name="throttlekit_denial_digest"),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("subject", "minute", "policy", "outcome"),
                        name="throttlekit_denial_once",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Dashboard",
            fields=[],
            options={
                "verbose_name": "dashboard",
                "verbose_name_plural": "dashboard",
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_throttlekit.denial",),
        ),
        migrations.CreateModel(
            name="Explanation",
            fields=[],
            options={
                "verbose_name": "explanation",
                "verbose_name_plural": "explain a request",
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_throttlekit.denial",),
        ),
    ]
