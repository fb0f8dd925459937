from dj_rest_auth.mfa.views import MFALoginView
from django.urls import include
from django.views.generic import TemplateView

urlpatterns += [
    path("auth/login/", MFALoginView.as_view()),
    path("auth/registration/", include("dj_rest_auth.registration.urls")),
    path("auth/", include("dj_rest_auth.urls")),
    path("auth/", include("dj_rest_auth.mfa.urls")),
    path("reset/<uid>/<token>/", TemplateView.as_view(), name="password_reset_confirm"),
]
