# The service with models inside. Build it in a folder of files from `gyroscan models export`.
ARG IMAGE=gyroscan:0.7.0
FROM ${IMAGE}
RUN --mount=target=/exports \
    for file in /exports/*.zip; do gyroscan models import "$file" || exit 1; done
