# Values for the prometheus-adapter chart. With them it serves what the pools' autoscalers follow.
rules:
  external:
    - seriesQuery: 'kvrelay_workers_wanted{pool!=""}'
      resources:
        overrides: {namespace: {resource: namespace}}
      # Each gateway exports the figure for the whole fleet, and an autoscaler would add them up.
      metricsQuery: max by (release, pool) (<<.Series>>{<<.LabelMatchers>>})
