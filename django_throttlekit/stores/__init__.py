"""Where counters live. Nothing here knows of HTTP."""
