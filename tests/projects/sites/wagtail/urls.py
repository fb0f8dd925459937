from django.http import HttpResponse
from wagtail.images.models import Image


def gallery(request):
    tags = [image.get_rendition("width-8").img_tag() for image in Image.objects.all()]
    return HttpResponse("".join(tags))


urlpatterns.insert(0, path("gallery/", gallery))
