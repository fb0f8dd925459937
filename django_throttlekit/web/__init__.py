"""What the three entry points share: a request's way in and out, and the answers."""
