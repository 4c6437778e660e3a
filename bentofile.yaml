# `bentoml build` packs the active version of every model, or those in GYROSCAN_MODELS.
# The dependencies are those of the installed gyroscan, by way of service/app.py.
service: service.app:Gyroscan
include:
  - /models/
  - /service/
  - /pyproject.toml
  - /LICENSE
exclude:
  - __pycache__/
docker:
  base_image: python:3.15-slim-trixie  # BentoML has no image of its own for Python 3.15.
envs:
  - name: BENTOML_DO_NOT_TRACK
    value: "true"
