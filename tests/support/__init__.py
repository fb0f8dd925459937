def statuses(client, path, count, method="get", **options):
    return [getattr(client, method)(path, **options).status_code for _ in range(count)]


def left(response):
    return int(response["X-RateLimit-Remaining"])
