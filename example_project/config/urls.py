from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.contrib.staticfiles.urls import staticfiles_urlpatterns
from django.urls import path
from drf_spectacular.views import SpectacularAPIView
from library import api, views
from rest_framework.authtoken.views import obtain_auth_token

urlpatterns = [
    path("", views.home, name="home"),
    path("suggest/", views.suggest, name="suggest"),
    path("search/", views.search, name="search"),
    path("read/", views.read, name="read"),
    path("usage/", views.usage, name="usage"),
    path("top-up/", views.top_up, name="top-up"),
    path("healthz", views.health),
    path("login/", LoginView.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("api/books/", api.Books.as_view(), name="books"),
    path("api/token/", obtain_auth_token, name="token"),
    path("api/schema/", SpectacularAPIView.as_view()),
    path("admin/", admin.site.urls),
    *staticfiles_urlpatterns(),
]
