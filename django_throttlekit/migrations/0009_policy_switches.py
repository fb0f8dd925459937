from django.db import migrations, models

import django_throttlekit.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_throttlekit", "0008_credit_and_overage"),
    ]

    operations = [
        migrations.CreateModel(
            name="PolicySwitch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("policy", django_throttlekit.models.fields.ExactCharField(max_length=200)),
                ("enabled", models.BooleanField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
