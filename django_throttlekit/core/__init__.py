"""The arithmetic of limiting. Nothing here knows of requests, settings or servers."""
