# Prometheus alert rules. A worker's status comes from it and from each gateway, hence `max by`.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayModelIsDown
        expr: min by (model) (kvrelay_model_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} has no decode worker. Run kvrelay doctor."}
      - alert: KvrelayModelIsDegraded
        expr: min by (model) (kvrelay_model_healthy) == 0 and min by (model) (kvrelay_model_up) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Something is amiss with {{ $labels.model }}. Run kvrelay status."}
      - alert: KvrelayWorkersAreLost
        expr: max by (model) (kvrelay_model_lost_workers) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} has lost {{ $value }} workers, and none has replaced them. Run kvrelay status."}
      - alert: KvrelayRegistryIsLost
        expr: kvrelay_gateway_registry_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The gateway at {{ $labels.instance }} hears from no registry."}
      # A target is kvrelay's by its job's name, or by what it served within the last hour.
      - alert: KvrelayTargetIsLost
        expr: >-
          up{job=~"kvrelay.*"} == 0 or (up == 0 and on (job, instance) (
          max_over_time(kvrelay_gateway_requests[1h]) or max_over_time(kvrelay_registry_workers[1h])
          or max_over_time(kvrelay_total_blocks[1h])))
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Prometheus cannot scrape {{ $labels.instance }}, so its alerts are silent."}
      - alert: KvrelayNoGatewayIsScraped
        expr: absent(kvrelay_gateway_requests)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Prometheus scrapes no gateway, so most of these alerts are silent."}
      - alert: KvrelayNoDecodeWorker
        expr: kvrelay_gateway_decode_workers == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A gateway can use no decode worker. Run kvrelay doctor."}
      # A full gateway refuses a request before it reads which of several models it is for.
      - alert: KvrelayRequestsFail
        expr: sum by (model) (rate(kvrelay_gateway_responses_total{status=~"5..|429"}[5m])) / sum by (model) (rate(kvrelay_gateway_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the requests{{ with $labels.model }} for {{ . }}{{ end }} fail or are turned away."}
      - alert: KvrelayBlocksAreDamaged
        expr: max by (worker) (increase(kvrelay_fallbacks_total{reason="checksum_mismatch"}[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: "Blocks reach {{ $labels.worker }} damaged. Check its network and memory."}
      - alert: KvrelayHandoffsFail
        expr: max by (worker, reason) (rate(kvrelay_fallbacks_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} falls back for {{ $labels.reason }}. Run kvrelay doctor."}
      - alert: KvrelayStreamsCannotMove
        expr: max by (worker) (increase(kvrelay_migrations_total{reason="diverged"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A stream that lost its worker ended with an error."}
      - alert: KvrelayGoalsAreMissed
        expr: sum by (model) (rate(kvrelay_goals_met_total{goal="both"}[10m])) / sum by (model) (rate(kvrelay_goals_judged_total[10m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Under 90% of the requests for {{ $labels.model }} meet their latency goals. Add workers."}
      - alert: KvrelayPinsPileUp
        expr: max by (worker) (kvrelay_pinned_blocks / kvrelay_total_blocks) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Decode has no room to pull from {{ $labels.worker }}. Add decode workers."}
      - alert: KvrelayStoreIsDown
        expr: kvrelay_registry_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A registry cannot use Redis. Its log says why."}
