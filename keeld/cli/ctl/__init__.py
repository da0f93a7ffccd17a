"""The commands of `keelctl`, and what they share."""
