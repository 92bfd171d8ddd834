rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'batchproof_requests_total{model="bad", status="503"}', values: 0+60x60}
      - {series: 'batchproof_errors_total{model="bad", status="503"}', values: 0+60x60}
      - {series: 'batchproof_requests_total{model="fine", status="400"}', values: 0+60x60}
      - {series: 'batchproof_errors_total{model="fine", status="400"}', values: 0+60x60}
      - {series: 'batchproof_queue_seconds_bucket{model="bad", le="0.25"}', values: 0+0x60}
      - {series: 'batchproof_queue_seconds_bucket{model="bad", le="1.0"}', values: 0+9x60}
      - {series: 'batchproof_queue_seconds_bucket{model="bad", le="+Inf"}', values: 0+9x60}
      - {series: 'batchproof_drift_flagged{model="bad", kind="column", name="age"}', values: 1+0x60}
      - {series: 'batchproof_drift_flagged{model="fine", kind="column", name="age"}', values: 0+0x60}
      - {series: 'batchproof_broken_versions{model="bad"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="BatchproofFailing", model="bad"}', value: 1}
          - {labels: '{alertname="BatchproofQueueing", model="bad"}', value: 1}
          - {labels: '{alertname="BatchproofDrift", model="bad"}', value: 1}
          - {labels: '{alertname="BatchproofBrokenVersion", model="bad"}', value: 1}
