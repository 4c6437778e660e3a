"""The REST service and the command line."""

import os

from models import host

__version__ = "0.7.0"

# Before BentoML or the hub's client is imported: both report usage unless told not to.
os.environ["BENTOML_DO_NOT_TRACK"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Before torch is imported. By default, an OpenMP thread spins for milliseconds while it waits. On a
# busy host, it then takes the core from the very thread that it is waiting for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
if host.cores() < (os.process_cpu_count() or 1):  # torch would count all of the host's cores.
    os.environ.setdefault("OMP_NUM_THREADS", str(host.cores()))
