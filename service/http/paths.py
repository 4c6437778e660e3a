"""The groups of paths that are treated alike."""

BENTO_PREFIX = "/bentoml"  # The BentoML APIs are at /bentoml/score and so on.

INSPECTING = {"/score", "/mask", "/embed"}
BENTO_APIS = {BENTO_PREFIX + path: path for path in INSPECTING}
BENTO_PAGES = {"/healthz", "/schema.json"}  # BentoML answers these itself.
# These need no key.
OPEN = {"/", "/livez", "/readyz", "/docs", "/openapi.json", "/metrics", *BENTO_PAGES}
OPEN_FOLDERS = ("/docs/", "/console/")
_LABELS = {path: path for path in (*INSPECTING, "/segment", "/models", *OPEN)} | BENTO_APIS


def route_label(path: str) -> str:
    """For the metrics."""
    return _LABELS.get(path) or ("/inspections" if path.startswith("/inspections") else "other")
