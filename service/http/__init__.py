"""The HTTP side of the service: access, uploads, routes and the console."""
