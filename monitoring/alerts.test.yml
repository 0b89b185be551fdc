# promtool test rules monitoring/alerts.test.yml
# Each alert is given a series that must fire it, and a neighbour that must not.
rule_files:
  - alerts.yml

tests:
  - name: daemons, workers and models
    interval: 1m
    input_series:
      - { series: 'up{job="poold", instance="gone:8000"}', values: 0x20 }
      - { series: 'up{job="poold", instance="restarted:8000"}', values: 1 1 1 1 0 0 1x14 }
      - { series: 'poold_manager_leader{job="poold", instance="a"}', values: 1x9 0x10 }
      - { series: 'poold_manager_leader{job="poold", instance="b"}', values: 0x20 }
      - { series: 'poold_worker_status{worker="gpu-1", status="inactive"}', values: 1x20 }
      - { series: 'poold_worker_status{worker="gpu-2", status="inactive"}', values: 0x20 }
      - { series: 'poold_worker_status{worker="gpu-2", status="draining"}', values: 1x20 }
      - { series: 'poold_model_status{model="broken", status="error"}', values: 1x20 }
      - { series: 'poold_model_status{model="on-demand", status="pending"}', values: 1x20 }
      - { series: 'poold_model_unplaced{model="huge"}', values: 1x20 }
      - { series: 'poold_model_unplaced{model="on-demand"}', values: 0x20 }
    alert_rule_test:
      - alertname: PooldDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, job: poold, instance: "gone:8000" }
            exp_annotations: { summary: "poold at gone:8000 cannot be scraped. Run poold doctor there." }
      - { alertname: PooldNoLeader, eval_time: 9m, exp_alerts: [] }
      - alertname: PooldNoLeader
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, job: poold }
            exp_annotations: { summary: "No manager leads, so nothing can change or fail over. Check etcd." }
      - alertname: PooldWorkerLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, worker: gpu-1 }
            exp_annotations: { summary: "gpu-1 is inactive. Start its poold, or run poold workers forget." }
      - alertname: PooldModelFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, model: broken }
            exp_annotations: { summary: "broken cannot serve. poold status says why." }
      - { alertname: PooldModelUnplaced, eval_time: 9m, exp_alerts: [] }
      - alertname: PooldModelUnplaced
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, model: huge }
            exp_annotations: { summary: "huge needs an instance that has no place. poold status says why." }

  - name: requests
    interval: 1m
    input_series:
      - { series: 'poold_requests_total{model="bad", status="200"}', values: 0+90x20 }
      - { series: 'poold_requests_total{model="bad", status="502"}', values: 0+10x20 }
      - { series: 'poold_requests_total{model="misused", status="200"}', values: 0+50x20 }
      - { series: 'poold_requests_total{model="misused", status="400"}', values: 0+50x20 }
      - { series: 'poold_requests_total{model="misused", status="502"}', values: 0+1x20 }
      - { series: 'poold_request_wait_seconds_bucket{model="slow", le="30.0"}', values: 0+50x20 }
      - { series: 'poold_request_wait_seconds_bucket{model="slow", le="60.0"}', values: 0+100x20 }
      - { series: 'poold_request_wait_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20 }
      - { series: 'poold_request_wait_seconds_bucket{model="quick", le="30.0"}', values: 0+99x20 }
      - { series: 'poold_request_wait_seconds_bucket{model="quick", le="60.0"}', values: 0+100x20 }
      - { series: 'poold_request_wait_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - alertname: PooldRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, model: bad }
            exp_annotations: { summary: "10% of the requests for bad fail." }
      - alertname: PooldLongWaits
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: slow }
            exp_annotations: { summary: "Requests for slow wait over 30 s. Raise max_replicas, or add GPUs." }

  - name: hosts
    interval: 1m
    input_series:
      - { series: 'poold_engine_failures_total{worker="gpu-1", model="shaky"}', values: 0 1 2 3x30 }
      - { series: 'poold_engine_failures_total{worker="gpu-1", model="once"}', values: 0 1x30 }
      - { series: 'poold_evictions_total{worker="gpu-1", model="a"}', values: 0+3x30 }
      - { series: 'poold_evictions_total{worker="gpu-1", model="b"}', values: 0+3x30 }
      - { series: 'poold_evictions_total{worker="gpu-2", model="c"}', values: 0+1x30 }
      - { series: 'poold_gpu_memory_capacity_bytes{worker="gpu-1", gpu="0"}', values: 80x30 }
      - { series: 'poold_gpu_memory_used_bytes{worker="gpu-1", gpu="0", use="foreign"}', values: 40x30 }
      - { series: 'poold_gpu_memory_capacity_bytes{worker="gpu-1", gpu="1"}', values: 80x30 }
      - { series: 'poold_gpu_memory_used_bytes{worker="gpu-1", gpu="1", use="awake"}', values: 70x30 }
      - { series: 'poold_gpu_memory_capacity_bytes{worker="cpu-1", gpu="ram"}', values: 80x30 }
      - { series: 'poold_gpu_memory_used_bytes{worker="cpu-1", gpu="ram", use="foreign"}', values: 40x30 }
      - { series: 'poold_webhook_events_total{instance="a", outcome="lost"}', values: 0 1x30 }
      - { series: 'poold_webhook_events_total{instance="b", outcome="delivered"}', values: 0+1x30 }
    alert_rule_test:
      - alertname: PooldEngineCrashing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, worker: gpu-1, model: shaky }
            exp_annotations: { summary: "shaky keeps failing on gpu-1. Read poold logs." }
      - { alertname: PooldEngineCrashing, eval_time: 25m, exp_alerts: [] }
      - alertname: PooldThrashing
        eval_time: 28m
        exp_alerts:
          - exp_labels: { severity: warning, worker: gpu-1 }
            exp_annotations: { summary: "Models on gpu-1 keep evicting each other. Raise min_awake_s, or add GPUs." }
      - alertname: PooldForeignMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, worker: gpu-1, gpu: "0" }
            exp_annotations: { summary: "Other programs hold 50% of GPU 0 on gpu-1." }
      - alertname: PooldWebhookFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Events from a did not reach the webhook. Its log says why." }

  - name: GPUs
    interval: 1m
    input_series:
      - { series: 'poold_gpu_out_of_service{worker="gpu-1", gpu="0"}', values: 0x2 1x5 }
      - { series: 'poold_gpu_out_of_service{worker="gpu-1", gpu="1"}', values: 0x8 }
    alert_rule_test:
      - alertname: PooldGpuOutOfService
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, worker: gpu-1, gpu: "0" }
            exp_annotations: { summary: "GPU 0 on gpu-1 is out of service. poold status says why." }
