# For `promtool test rules`. The server `well` is busy and healthy; each of the others has one fault.
rule_files: [../../deploy/chart/files/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tensorwire", instance="well"}', values: 1x28 0 0}
      - {series: 'tensorwire_requests_total{instance="well", route="execute", status="200"}', values: 0+1000x30}
      - {series: 'tensorwire_requests_total{instance="well", route="execute", status="422"}', values: 0+100x30}
      - {series: 'tensorwire_requests_total{instance="well", route="execute", status="500"}', values: 0+1x30}
      - {series: 'tensorwire_requests_total{instance="well", route="readiness", status="503"}', values: 0+30x30}
      - {series: 'tensorwire_memory_used_bytes{instance="well", engine="cpu"}', values: 80x30}
      - {series: 'tensorwire_memory_limit_bytes{instance="well", engine="cpu"}', values: 100x30}
      - {series: 'tensorwire_queue_wait_seconds_bucket{instance="well", engine="cpu", le="1"}', values: 0+95x30}
      - {series: 'tensorwire_queue_wait_seconds_bucket{instance="well", engine="cpu", le="10"}', values: 0+100x30}
      - {series: 'tensorwire_queue_wait_seconds_bucket{instance="well", engine="cpu", le="+Inf"}', values: 0+100x30}
      - {series: 'tensorwire_queued_requests{instance="well", engine="cpu"}', values: 3x30}
      - {series: 'tensorwire_device_seconds_total{instance="well", engine="cpu", kind="matmul"}', values: 0+50x30}
      - {series: 'tensorwire_cache_evictions_total{instance="well", engine="cpu"}', values: 0+5x30}
      - {series: 'tensorwire_build_seconds_sum{instance="well", engine="cpu"}', values: 0+1x30}
      - {series: 'tensorwire_model_load_failed{instance="well", model="copied"}', values: 0x27 1 1 1}

      - {series: 'up{job="tensorwire", instance="down"}', values: 1x10 0x20}
      - {series: 'tensorwire_requests_total{instance="failing", route="execute", status="200"}', values: 0+9x30}
      - {series: 'tensorwire_requests_total{instance="failing", route="execute", status="500"}', values: 0+1x30}
      - {series: 'tensorwire_requests_total{instance="failing", route="health", status="200"}', values: 0+1000x30}
      - {series: 'tensorwire_requests_total{instance="refusing", route="execute", status="507"}', values: 0+1x30}
      - {series: 'tensorwire_memory_used_bytes{instance="full", engine="cpu"}', values: 95x30}
      - {series: 'tensorwire_memory_limit_bytes{instance="full", engine="cpu"}', values: 100x30}
      - {series: 'tensorwire_queue_wait_seconds_bucket{instance="slow", engine="cpu", le="1"}', values: 0+50x30}
      - {series: 'tensorwire_queue_wait_seconds_bucket{instance="slow", engine="cpu", le="10"}', values: 0+100x30}
      - {series: 'tensorwire_queue_wait_seconds_bucket{instance="slow", engine="cpu", le="+Inf"}', values: 0+100x30}
      - {series: 'tensorwire_queued_requests{instance="stalled", engine="cpu"}', values: 3x30}
      - {series: 'tensorwire_device_seconds_total{instance="stalled", engine="cpu", kind="matmul"}', values: 50x30}
      - {series: 'tensorwire_cache_evictions_total{instance="thrashing", engine="cpu"}', values: 0+5x30}
      - {series: 'tensorwire_build_seconds_sum{instance="thrashing", engine="cpu"}', values: 0+30x30}
      - {series: 'tensorwire_model_load_failed{instance="stale", model="broken"}', values: 1x30}
    promql_expr_test:
      - expr: group by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TensorwireDown", instance="down"}', value: 1}
          - {labels: '{alertname="TensorwireFailingRequests", instance="failing"}', value: 1}
          - {labels: '{alertname="TensorwireRefusingWork", instance="refusing"}', value: 1}
          - {labels: '{alertname="TensorwireMemoryNearlyFull", instance="full"}', value: 1}
          - {labels: '{alertname="TensorwireLongQueues", instance="slow"}', value: 1}
          - {labels: '{alertname="TensorwireStalled", instance="stalled"}', value: 1}
          - {labels: '{alertname="TensorwireCacheThrashing", instance="thrashing"}', value: 1}
          - {labels: '{alertname="TensorwireModelNotLoaded", instance="stale"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'up{job="another", instance="another"}', values: 0x10}
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TensorwireAbsent"}', value: 1}
