# Runs on a GPU or a CPU. docs/deploy.md shows how TORCH makes a far smaller image for CPUs alone.
ARG BASE=python:3.15-slim-trixie

FROM ${BASE} AS build
ARG TORCH="--constraint constraints.txt torch"
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/gyroscan/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
# TORCH holds several arguments for pip.
# hadolint ignore=DL3013,SC2086
RUN python3 -m venv /opt/gyroscan && pip install ${TORCH}
COPY pyproject.toml README.md LICENSE ./
COPY models models
COPY service service
RUN sed -i '/^torch/d' constraints.txt && pip install --constraint constraints.txt '.[shared-history]'

FROM ${BASE}
COPY --from=build /opt/gyroscan /opt/gyroscan
RUN useradd --uid 10001 --home-dir /data --create-home gyroscan \
    && install -d -o gyroscan /data/models /data/bentos /data/envs /data/tmp
# Nothing is written outside /data and /tmp. With BENTOML_CONTAINERIZED, a dead worker ends the
# container, for the orchestrator to restart.
ENV PATH=/opt/gyroscan/bin:$PATH \
    BENTOML_HOME=/data \
    BENTOML_CONTAINERIZED=true \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 3000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 3000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gyroscan"]
CMD ["serve", "--host", "0.0.0.0"]
