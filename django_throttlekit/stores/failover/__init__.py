"""The way to the stores, and what happens while one is down."""
