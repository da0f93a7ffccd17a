"""The agent: from a log to a transcript, and from a transcript to the next events."""
