"""A small lending library. These settings are for trying things on your own machine."""

import os
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "example-only"
DEBUG = True
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
LOGIN_URL, LOGIN_REDIRECT_URL, LOGOUT_REDIRECT_URL = "login", "home", "home"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework",
    "rest_framework.authtoken",
    "drf_spectacular",
    "django_throttlekit",
    "library",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django_throttlekit.middleware.RateLimitMiddleware",
]

AUTHENTICATION_BACKENDS = [
    "django_throttlekit.auth.LoginGuard",
    "django.contrib.auth.backends.ModelBackend",
]


THROTTLEKIT = {
    "POLICIES": {
        "site": {"rate": "300/min", "paths": ["/*"], "exclude": ["/healthz", "/static/*", "books"]},
        "bad-tokens": {"rate": "50/h", "paths": ["/api/*"], "count_if": [401]},
        # A real site would ban for a day. This ban is short, because the one banned is you.
        "probes": {"rate": "2/15s", "paths": ["/.env", "/wp-login.php"], "ban": "15s"},
        "api": {"key": "user", "plan": "library.plans.api_plan"},
        "words": {"key": "user", "plan": "library.plans.reading_plan"},
        "stricter-site": {
            "rate": "20/min",
            "paths": ["/*"],
            "exclude": ["admin:*"],
            "dry_run": True,
        },
    },
}

# With no CACHES at all, the workers of this host share the embedded store.
if "REDIS_URL" in os.environ:
    CACHES = {
        "default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": os.environ["REDIS_URL"]}
    }

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("DATABASE_FILE", BASE_DIR / "db.sqlite3"),
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "rest_framework.authentication.TokenAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_THROTTLE_CLASSES": ["django_throttlekit.drf.PolicyThrottle"],
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
}
SPECTACULAR_SETTINGS = {"TITLE": "Corner Library", "VERSION": "1", "SERVE_INCLUDE_SCHEMA": False}

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
