"""The REST service and the command line."""

import os

__version__ = "0.5.0"

# Before BentoML or the hub's client is imported: both report usage unless told not to.
os.environ["BENTOML_DO_NOT_TRACK"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
