"""The real ring and directory, on a seeded imitation of time and TCP."""
