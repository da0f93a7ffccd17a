"""Inputs that nobody types: on a schedule, from a webhook, or fired by hand."""
