"""The arithmetic of limiting. Nothing here knows of requests or servers."""
