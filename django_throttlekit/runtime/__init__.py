"""What a process holds: its stores, its snapshot of the policies, and its background work."""
