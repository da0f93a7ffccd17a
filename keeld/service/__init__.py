"""The process as a service: its sockets, systemd, and restarting in place."""
