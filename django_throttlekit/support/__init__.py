"""What an operator asks about one client or request: status, explain, reset and health."""
