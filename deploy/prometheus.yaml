# Scrapes a fleet. List each gateway and registry; the workers are found through a gateway.
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvrelay-gateway
    static_configs:
      - targets: ["gateway:8000"]
  - job_name: kvrelay-registry
    static_configs:
      - targets: ["registry:9100"]
  - job_name: kvrelay-worker
    http_sd_configs:
      - {url: "http://gateway:8000/targets", refresh_interval: 15s}
    # A worker counts only its part of a request. Under another name, no sum counts that twice.
    metric_relabel_configs:
      - {source_labels: [__name__], regex: "vllm:(.*)", target_label: __name__, replacement: "vllm_worker:$1"}
