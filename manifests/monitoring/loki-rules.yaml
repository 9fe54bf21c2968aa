# Rules for Loki's ruler. docs/runbook.md says what to do about each.
# Change {container="shardgen"} to suit your labels. Under KubeRay the events come from the submitter pod.
# They expect no --log-prefix.
groups:
  - name: shardgen
    rules:
      - alert: ShardgenStalled
        expr: |
          max by (namespace, pod, worker) (max_over_time(
            {container="shardgen"} |= `"event":"progress"` | json worker, stalled_s | unwrap stalled_s | __error__="" [2m]
          )) > 300
        labels: {severity: critical}
        annotations: {summary: No token and no row for five minutes}
      - alert: ShardgenOomStorm
        expr: |
          sum by (namespace, pod, worker) (count_over_time(
            {container="shardgen"} |= `"event":"oom_split"` | json worker [10m]
          )) > 20
        labels: {severity: warning}
        annotations: {summary: Groups keep running out of memory}
      - alert: ShardgenFailuresRising
        expr: |
          sum by (namespace, pod) (sum_over_time(
            {container="shardgen"} |= `"event":"progress"` | json new_failed | unwrap new_failed | __error__="" [10m]
          )) / sum by (namespace, pod) (sum_over_time(
            {container="shardgen"} |= `"event":"progress"` | json new_rows | unwrap new_rows | __error__="" [10m]
          )) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of recent rows failed}
      - alert: ShardgenTruncationRising
        expr: |
          sum by (namespace, pod) (sum_over_time(
            {container="shardgen"} |= `"event":"progress"` | json new_truncated | unwrap new_truncated | __error__="" [10m]
          )) / sum by (namespace, pod) (sum_over_time(
            {container="shardgen"} |= `"event":"progress"` | json new_rows | unwrap new_rows | __error__="" [10m]
          )) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Over 10% of recent answers were cut off}
      - alert: ShardgenSlowFallback
        expr: |
          sum by (namespace, pod) (count_over_time(
            {container="shardgen"} |= `"event":"progress"` | json slow_fallback | slow_fallback="true" [2m]
          )) > 0
        labels: {severity: warning}
        annotations: {summary: A slower engine or kernel is in use}
      - alert: ShardgenWaitingOnInput
        expr: |
          avg by (namespace, pod, worker) (avg_over_time(
            {container="shardgen"} |= `"event":"progress"` |= `"phase":"generating"`
              | json worker, recent_input_wait_share | unwrap recent_input_wait_share | __error__="" [10m]
          )) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The GPU waits for its input over a fifth of the time}
