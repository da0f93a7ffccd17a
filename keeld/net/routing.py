"""What an API needs to declare its routes and serve them."""

from keeld.net.app import build_app
from keeld.net.messages import Raw, Reply, Request, Response, Send, Stream
from keeld.net.table import Route, Routes

__all__ = ["Raw", "Reply", "Request", "Response", "Route", "Routes", "Send", "Stream", "build_app"]
