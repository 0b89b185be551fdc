# Scrapes a poold on this host. Try it with: prometheus --config.file monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One target for each daemon: its router's port, or else its worker's or its manager's.
  - job_name: poold
    # A router with keys asks for a viewer's: poold keys add prometheus --role viewer
    # Workers and managers ask for the cluster token, where one is set.
    # authorization: { credentials_file: /etc/prometheus/poold-token }
    static_configs:
      - targets: ["127.0.0.1:8000"]

  # One target for each worker.
  - job_name: poold-engines
    metrics_path: /metrics/engines
    # authorization: { credentials_file: /etc/prometheus/poold-token }
    static_configs:
      - targets: ["127.0.0.1:7000"]
