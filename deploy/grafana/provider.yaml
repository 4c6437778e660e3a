apiVersion: 1
providers:
  - name: gyroscan
    options: {path: /dashboards}
