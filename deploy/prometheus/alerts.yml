groups:
  - name: gyroscan
    rules:
      - alert: GyroscanNotReady
        expr: up{job="gyroscan"} == 0 or gyroscan_ready == 0 or absent(up{job="gyroscan"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica is down, or its model is failing.

      - alert: GyroscanErrors
        expr: >
          sum(rate(gyroscan_requests_total{route=~"/score|/mask|/embed", status!~"200|422"}[5m]))
          / sum(rate(gyroscan_requests_total{route=~"/score|/mask|/embed"}[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of frames get no verdict. gyroscan_errors_total has the causes.

      # Set the limit to the line's cycle time.
      - alert: GyroscanSlow
        expr: >
          histogram_quantile(0.99,
            sum by (le) (rate(gyroscan_request_seconds_bucket{route="/score"}[5m]))) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The 99th percentile of /score is above 250 ms.

      - alert: GyroscanRejectRate
        expr: >
          sum by (model) (rate(gyroscan_verdicts_total{verdict="reject"}[15m]))
          / sum by (model) (rate(gyroscan_verdicts_total[15m])) > 0.1
          and sum by (model) (increase(gyroscan_verdicts_total[15m])) >= 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} rejects over 10% of parts."

      - alert: GyroscanUninspectable
        expr: >
          sum by (model) (rate(gyroscan_verdicts_total{verdict="uninspectable"}[5m]))
          / sum by (model) (rate(gyroscan_verdicts_total[5m])) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot judge over 5% of frames. Check the light and the camera."

      - alert: GyroscanRedisDown
        expr: gyroscan_cache_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Redis does not answer. Inspection goes on without the cache.

      - alert: GyroscanModelRefused
        expr: gyroscan_model_refused == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The active version of {{ $labels.model }} does not load, and an older one is serving."

      - alert: GyroscanDrift
        expr: max by (model, cause) (gyroscan_drift_cause) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The frames of {{ $labels.model }} have drifted. Likely cause: {{ $labels.cause }}."
