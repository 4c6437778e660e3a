"""The groups of paths that are treated alike."""

BENTO_PREFIX = "/bentoml"  # The BentoML APIs are at /bentoml/score and so on.

INSPECTING = {"/score", "/mask", "/embed"}
BENTO_APIS = {BENTO_PREFIX + path: path for path in INSPECTING}
BENTO_PAGES = {"/healthz", "/schema.json"}  # BentoML answers these itself.
# These need no key.
OPEN = {"/", "/livez", "/readyz", "/docs", "/openapi.json", "/metrics", *BENTO_PAGES}
OPEN_FOLDERS = ("/docs/", "/console/")
# The `route` label of the metrics. Any other path has the label "other".
ROUTE_LABELS = {path: path for path in (*INSPECTING, "/segment", "/models", *OPEN)} | BENTO_APIS
