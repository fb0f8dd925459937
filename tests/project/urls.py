from django.contrib import admin
from django.contrib.staticfiles.urls import staticfiles_urlpatterns
from django.urls import path

from django_throttlekit import ratelimit
from tests.project import views

urlpatterns = [
    path("ok/", views.ok, name="ok"),
    path("async/", views.aok, name="async"),
    path("items/<int:pk>/", views.ok, name="item"),
    path("race/", views.rolls_back),
    path("signin/", views.signin, name="signin"),
    path("endless/", views.endless),
    path("slow/", views.slow),
    path("decorated/", ratelimit(concurrency=1, group="slow")(views.slow)),
    path("api/", views.Api.as_view(), name="api"),
    path("admin/", admin.site.urls),
    *staticfiles_urlpatterns(),
]
