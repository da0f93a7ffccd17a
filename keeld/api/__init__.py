"""The sessions API, `/v1`."""
