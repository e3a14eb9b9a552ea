# Compose and the chart both use this file. Each scrapes its servers as the job `tensorwire`.
groups:
  - name: tensorwire
    rules:
      - alert: TensorwireDown
        expr: up{job="tensorwire"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its sessions' clients give up after five minutes."

      - alert: TensorwireAbsent
        expr: absent(up{job="tensorwire"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no server to scrape.

      - alert: TensorwireFailingRequests
        # 410 is a lost device. 503 is a drain and 507 a full memory, which are no faults of the server's.
        expr: |
          sum without (route, status) (rate(tensorwire_requests_total{status=~"410|500"}[5m]))
            / sum without (route, status) (rate(tensorwire_requests_total{route!~"health|readiness|metrics"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests. Its log says why."

      - alert: TensorwireRefusingWork
        expr: sum without (route) (rate(tensorwire_requests_total{status=~"429|507"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering {{ $labels.status }} (429: a full queue; 507: a full memory)."

      - alert: TensorwireMemoryNearlyFull
        expr: tensorwire_memory_used_bytes / tensorwire_memory_limit_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} on {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory limit."

      - alert: TensorwireLongQueues
        expr: histogram_quantile(0.9, rate(tensorwire_queue_wait_seconds_bucket[5m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests for {{ $labels.engine }} on {{ $labels.instance }} wait over five seconds to start."

      - alert: TensorwireStalled
        expr: |
          tensorwire_queued_requests > 0
            unless sum without (kind) (rate(tensorwire_device_seconds_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.engine }} on {{ $labels.instance }} has queued requests and finishes none. Its driver may hang."

      - alert: TensorwireModelNotLoaded
        expr: tensorwire_model_load_failed > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The files of {{ $labels.model }} do not load on {{ $labels.instance }}. Its log says why."

      - alert: TensorwireCacheThrashing
        expr: |
          rate(tensorwire_cache_evictions_total[10m]) > 0
            and rate(tensorwire_build_seconds_sum[10m]) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} on {{ $labels.instance }} spends a quarter of its time building primitives. Raise cache_capacity."
