from rest_framework import generics, serializers

from library.catalogue import BOOKS


class BookSerializer(serializers.Serializer):
    title = serializers.CharField()
    year = serializers.IntegerField()


class Books(generics.ListAPIView):
    """The catalogue. The caller's plan sets the rate."""

    queryset = BOOKS
    serializer_class = BookSerializer
    throttle_scope = "api"
