"""Makes each gunicorn worker say that it has started, in uvicorn's words."""


def post_worker_init(worker):
    worker.log.info("Application startup complete.")
