groups:
  - name: batchproof
    rules:
      - alert: BatchproofFailing
        expr: >
          sum by (model) (rate(batchproof_errors_total{status=~"429|5.."}[5m]))
          / sum by (model) (rate(batchproof_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.model }} fail or are shed."
      - alert: BatchproofQueueing
        expr: >
          histogram_quantile(0.99,
          sum by (model, le) (rate(batchproof_queue_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} wait over 250 ms. Add replicas."
      - alert: BatchproofDrift
        expr: max by (model, kind, name) (batchproof_drift_flagged) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.model }}, {{ $labels.kind }} {{ $labels.name }} has drifted."
      - alert: BatchproofBrokenVersion
        expr: max by (model) (batchproof_broken_versions) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A version of {{ $labels.model }} does not load. See /v1/models."
