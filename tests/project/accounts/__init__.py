class Router:
    """Keeps django_throttlekit in the database "limits"."""

    def db_for_read(self, model, **hints):
        return "limits" if model._meta.app_label == "django_throttlekit" else None

    db_for_write = db_for_read

    def allow_migrate(self, db, app_label, **hints):
        return (db == "limits") == (app_label == "django_throttlekit")
