groups:
  - name: raykiln
    rules:
      - alert: RunStalled
        expr: max by (run, name) (ray_raykiln_step_age_seconds) > 1800
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.run }}) holds workers, and has made no step for 30 minutes."
          action: "raykiln logs {{ $labels.run }}"
      - alert: LossNotFinite
        expr: max by (run, name) (max_over_time(ray_raykiln_diverged[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.run }}) has diverged."
          action: "raykiln status {{ $labels.run }}"
      - alert: RestartLoop
        expr: max by (run, name) (ray_raykiln_restarts - min_over_time(ray_raykiln_restarts[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.run }}) has restarted three times in 30 minutes."
          action: "raykiln status {{ $labels.run }}"
      - alert: CheckpointOld
        expr: max by (run, name) (ray_raykiln_checkpoint_age_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.run }}) has trained for an hour without a checkpoint."
          action: "Lower checkpoint.every, with raykiln stop and raykiln resume."
      - alert: RunFailed
        expr: max by (run, name) (max_over_time(ray_raykiln_failed[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.run }}) has failed."
          action: "raykiln status {{ $labels.run }}"
      - alert: MlflowBehind
        expr: max by (run, name) (ray_raykiln_mirror_lag_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.run }}) has not reached MLflow for ten minutes."
          action: "raykiln doctor"
