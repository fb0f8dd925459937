import json

from django.contrib.auth import aauthenticate, alogin, authenticate, get_user_model
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.views import LoginView
from django.db.models import Q
from django.http import HttpResponse, HttpResponseRedirect
from rest_framework.authentication import BasicAuthentication
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView


class Login(LoginView):
    def form_invalid(self, form):
        return HttpResponse("wrong")  # a page would take longer than all the rest


async def asign_in(request):
    if user := await aauthenticate(request, **request.POST.dict()):
        await alogin(request, user)
    return HttpResponseRedirect("/") if user else HttpResponse("wrong")


def check_each(request):
    """Passes on whatever it is sent, and keeps no session."""
    users = [authenticate(request, **each) for each in json.loads(request.body)]
    return HttpResponse(status=204 if users[-1] else 401)


class Basic(APIView):
    authentication_classes = [BasicAuthentication]
    permission_classes = [IsAuthenticated]
    throttle_classes = []

    def get(self, request):
        return Response()


class ByNameOrEmail(ModelBackend):
    def authenticate(self, request, username, password):
        named = Q(username__iexact=username) | Q(email__iexact=username)
        users = get_user_model().objects.filter(named)
        return next((user for user in users if user.check_password(password)), None)
