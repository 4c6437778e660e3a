rule_files: [alerts.yml]

tests:
  - name: a healthy line raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1x30}
      - {series: 'gyroscan_ready{job="pods", instance="a"}', values: 1x30}
      - {series: 'gyroscan_cache_up', values: 1x30}
      - {series: 'gyroscan_model_refused{model="cap"}', values: 0x30}
      - {series: 'gyroscan_requests_total{route="/score", status="200"}', values: 0+1000x30}
      - {series: 'gyroscan_requests_total{route="/score", status="503"}', values: 0+5x30}
      - {series: 'gyroscan_requests_total{route="other", status="404"}', values: 0+500x30}
      - {series: 'gyroscan_request_seconds_bucket{route="/score", le="0.25"}', values: 0+995x30}
      - {series: 'gyroscan_request_seconds_bucket{route="/score", le="+Inf"}', values: 0+1000x30}
      - {series: 'gyroscan_request_seconds_bucket{route="/score", le="1.0"}', values: 0+1000x30}
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="pass"}', values: 0+950x30}
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="reject"}', values: 0+40x30}
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="uninspectable"}', values: 0+10x30}
      - {series: 'gyroscan_verdicts_total{model="rare", route="/score", verdict="reject"}', values: 0+1x30}
      # The line fetches two pictures of each reject, and repeats some requests.
      - {series: 'gyroscan_verdicts_total{model="cap", route="/mask", verdict="reject"}', values: 0+80x30}
      - {series: 'gyroscan_repeated_frames_total{model="cap"}', values: 0+20x30}
      - {series: 'up{job="database"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 25m, alertname: GyroscanNotReady}
      - {eval_time: 25m, alertname: GyroscanErrors}
      - {eval_time: 25m, alertname: GyroscanSlow}
      - {eval_time: 25m, alertname: GyroscanRejectRate}
      - {eval_time: 25m, alertname: GyroscanUninspectable}
      - {eval_time: 25m, alertname: GyroscanFrozenCamera}
      - {eval_time: 25m, alertname: GyroscanRedisDown}
      - {eval_time: 25m, alertname: GyroscanModelRefused}

  - name: a replica that is down
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1x30}
      - {series: 'gyroscan_ready{job="pods", instance="a"}', values: 1x30}
      - {series: 'up{job="pods", instance="b"}', values: 1x10 0x20}
      - {series: 'gyroscan_ready{job="pods", instance="b"}', values: 1x10 stale}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanNotReady
        exp_alerts:
          - exp_labels: {severity: critical, job: pods, instance: b}
            exp_annotations:
              summary: A replica is down, or its model is failing.

  - name: a replica whose model fails
    interval: 1m
    input_series:
      - {series: 'up{job="gyroscan"}', values: 1x30}
      - {series: 'gyroscan_ready', values: 1x10 0x20}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanNotReady
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A replica is down, or its model is failing.

  - name: no replica at all
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanNotReady
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A replica is down, or its model is failing.

  - name: overload
    interval: 1m
    input_series:
      - {series: 'gyroscan_requests_total{route="/score", status="200"}', values: 0+100x30}
      - {series: 'gyroscan_requests_total{route="/score", status="503"}', values: 0+5x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 1% of frames get no verdict. gyroscan_errors_total has the causes.

  - name: every frame is refused as unsupported
    interval: 1m
    input_series:
      - {series: 'gyroscan_requests_total{route="/score", status="422"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 1% of frames get no verdict. gyroscan_errors_total has the causes.

  - name: a frozen camera
    interval: 1m
    input_series:
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="pass"}', values: 0+10x30}
      - {series: 'gyroscan_repeated_frames_total{model="cap"}', values: 0x22 10+10x7}
    alert_rule_test:
      - {eval_time: 22m, alertname: GyroscanFrozenCamera}
      - eval_time: 25m
        alertname: GyroscanFrozenCamera
        exp_alerts:
          - exp_labels: {severity: critical, model: cap}
            exp_annotations:
              summary: Most frames for cap repeat earlier ones. The camera may be frozen.

  - name: slow replies
    interval: 1m
    input_series:
      - {series: 'gyroscan_request_seconds_bucket{route="/score", le="0.25"}', values: 0+90x30}
      - {series: 'gyroscan_request_seconds_bucket{route="/score", le="1.0"}', values: 0+100x30}
      - {series: 'gyroscan_request_seconds_bucket{route="/score", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The 99th percentile of /score is above 250 ms.

  - name: many rejects and blind frames
    interval: 1m
    input_series:
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="pass"}', values: 0+70x30}
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="reject"}', values: 0+20x30}
      - {series: 'gyroscan_verdicts_total{model="cap", route="/score", verdict="uninspectable"}', values: 0+10x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanRejectRate
        exp_alerts:
          - exp_labels: {severity: warning, model: cap}
            exp_annotations:
              summary: cap rejects over 10% of parts.
      - eval_time: 25m
        alertname: GyroscanUninspectable
        exp_alerts:
          - exp_labels: {severity: critical, model: cap}
            exp_annotations:
              summary: cap cannot judge over 5% of frames. Check the light and the camera.

  - name: Redis down and a refused version
    interval: 1m
    input_series:
      - {series: 'gyroscan_cache_up', values: 1x10 0x20}
      - {series: 'gyroscan_model_refused{model="cap"}', values: 0x10 1x20}
    alert_rule_test:
      - eval_time: 25m
        alertname: GyroscanRedisDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Redis does not answer. Inspection goes on without the cache.
      - eval_time: 25m
        alertname: GyroscanModelRefused
        exp_alerts:
          - exp_labels: {severity: warning, model: cap}
            exp_annotations:
              summary: The active version of cap does not load, and an older one is serving.

  - name: the history fails, and then loses images
    interval: 1m
    input_series:
      - {series: 'gyroscan_history_up{work="images"}', values: 1x10 0x20}
      - {series: 'gyroscan_history_lost_total{what="image"}', values: 0x20 1+1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: GyroscanHistoryFailing}
      - {eval_time: 15m, alertname: GyroscanHistoryLosing}
      - eval_time: 15m
        alertname: GyroscanHistoryFailing
        exp_alerts:
          - exp_labels: {severity: warning, work: images}
            exp_annotations:
              summary: "The history fails at this work: images. Inspection goes on."
      - eval_time: 25m
        alertname: GyroscanHistoryLosing
        exp_alerts:
          - exp_labels: {severity: critical, what: image}
            exp_annotations:
              summary: The history could not keep every image. Its store is slow, full or absent.

  - name: drift names its cause
    interval: 1m
    input_series:
      - {series: 'gyroscan_drift_cause{model="cap", cause="light"}', values: 0x30}
      - {series: 'gyroscan_drift_cause{model="cap", cause="focus"}', values: 0x10 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: GyroscanDrift}
      - eval_time: 25m
        alertname: GyroscanDrift
        exp_alerts:
          - exp_labels: {severity: warning, model: cap, cause: focus}
            exp_annotations:
              summary: "The frames of cap have drifted. Likely cause: focus."
