"""What is limited, and who is counted. All of it is compiled before the first request."""
