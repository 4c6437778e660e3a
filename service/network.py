import socket

from models.errors import GyroscanError


def require_port(host: str, port: int) -> str:
    """Fails at once, with the cause, if nothing can listen there. Returns the host's address."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port))
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise GyroscanError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return str(address[0])
