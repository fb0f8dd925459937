from django.http import HttpResponse
from django.urls import path

urlpatterns.insert(0, path("health/", lambda request: HttpResponse("ok")))
