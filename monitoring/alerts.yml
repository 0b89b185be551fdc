groups:
  - name: poold
    rules:
      - alert: PooldDown
        expr: up{job="poold"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "poold at {{ $labels.instance }} cannot be scraped. Run poold doctor there."

      - alert: PooldNoLeader
        expr: max by (job) (poold_manager_leader) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No manager leads, so nothing can change or fail over. Check etcd."

      - alert: PooldWorkerLost
        expr: max by (worker) (poold_worker_status{status="inactive"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.worker }} is inactive. Start its poold, or run poold workers forget."

      - alert: PooldGpuOutOfService
        expr: max by (worker, gpu) (poold_gpu_out_of_service) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.worker }} is out of service. poold status says why."

      - alert: PooldModelFailed
        expr: max by (model) (poold_model_status{status="error"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} cannot serve. poold status says why."

      - alert: PooldModelUnplaced
        expr: max by (model) (poold_model_unplaced) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} needs an instance that has no place. poold status says why."

      - alert: PooldEngineCrashing
        expr: sum by (worker, model) (increase(poold_engine_failures_total[15m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} keeps failing on {{ $labels.worker }}. Read poold logs."

      - alert: PooldRequestsFailing
        expr: |
          sum by (model) (rate(poold_requests_total{status=~"5..", model!=""}[5m]))
            / sum by (model) (rate(poold_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      - alert: PooldLongWaits
        expr: histogram_quantile(0.95, sum by (model, le) (rate(poold_request_wait_seconds_bucket[5m]))) > 30
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} wait over 30 s. Raise max_replicas, or add GPUs."

      - alert: PooldThrashing
        expr: sum by (worker) (rate(poold_evictions_total[10m])) * 60 > 4
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Models on {{ $labels.worker }} keep evicting each other. Raise min_awake_s, or add GPUs."

      - alert: PooldForeignMemory
        expr: |
          max by (worker, gpu) (poold_gpu_memory_used_bytes{use="foreign", gpu!="ram"})
            / max by (worker, gpu) (poold_gpu_memory_capacity_bytes) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Other programs hold {{ $value | humanizePercentage }} of GPU {{ $labels.gpu }} on {{ $labels.worker }}."

      - alert: PooldWebhookFailing
        expr: sum by (instance) (increase(poold_webhook_events_total{outcome="lost"}[30m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Events from {{ $labels.instance }} did not reach the webhook. Its log says why."
