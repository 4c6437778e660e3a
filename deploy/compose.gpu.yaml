# Add with a second -f, on a host with the NVIDIA Container Toolkit.
services:
  gyroscan:
    environment:
      GYROSCAN_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
