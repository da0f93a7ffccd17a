"""Sockets, TLS and HTTP/1.1: everything between a client's bytes and a typed handler."""
