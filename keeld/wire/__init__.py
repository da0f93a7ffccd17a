"""The shapes of requests and replies, shared by the daemon and its client."""
