groups:
  - name: gyroscan
    rules:
      - alert: GyroscanNotReady
        # A replica is a target that has lately had gyroscan's metrics, whatever its job is called.
        expr: >
          gyroscan_ready == 0
          or (up == 0 and on (job, instance) present_over_time(gyroscan_ready[1d]))
          or up{job="gyroscan"} == 0
          or absent(gyroscan_ready)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica is down, or its model is failing.

      - alert: GyroscanErrors
        expr: >
          sum(rate(gyroscan_requests_total{route=~"/score|/mask|/embed", status!="200"}[5m]))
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
          sum by (model) (rate(gyroscan_verdicts_total{route="/score", verdict="reject"}[15m]))
          / sum by (model) (rate(gyroscan_verdicts_total{route="/score"}[15m])) > 0.1
          and sum by (model) (increase(gyroscan_verdicts_total{route="/score"}[15m])) >= 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} rejects over 10% of parts."

      - alert: GyroscanUninspectable
        expr: >
          sum by (model) (rate(gyroscan_verdicts_total{route="/score", verdict="uninspectable"}[5m]))
          / sum by (model) (rate(gyroscan_verdicts_total{route="/score"}[5m])) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot judge over 5% of frames. Check the light and the camera."

      - alert: GyroscanFrozenCamera
        expr: >
          sum by (model) (rate(gyroscan_repeated_frames_total[2m]))
          / sum by (model) (rate(gyroscan_verdicts_total{route="/score"}[2m])) > 0.6
          and sum by (model) (increase(gyroscan_repeated_frames_total[2m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: "Most frames for {{ $labels.model }} repeat earlier ones. The camera may be frozen."

      - alert: GyroscanRedisDown
        expr: gyroscan_cache_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Redis does not answer. Inspection goes on without the cache.

      - alert: GyroscanHistoryFailing
        expr: gyroscan_history_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The history fails at this work: {{ $labels.work }}. Inspection goes on."

      - alert: GyroscanHistoryLosing
        expr: sum by (what) (increase(gyroscan_history_lost_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "The history could not keep every {{ $labels.what }}. Its store is slow, full or absent."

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
