"""The director ring: who is a member, which backends there are, and where each user goes."""
