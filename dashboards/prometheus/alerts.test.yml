# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: RunStalled
    interval: 1m
    input_series:
      - {series: 'ray_raykiln_step_age_seconds{run="a1", name="sick"}', values: "0+60x40"}
      - {series: 'ray_raykiln_step_age_seconds{run="b2", name="well"}', values: "0+60x20 0+60x19"}
    alert_rule_test:
      - {alertname: RunStalled, eval_time: 29m, exp_alerts: []}
      - alertname: RunStalled
        eval_time: 32m
        exp_alerts:
          - exp_labels: {run: a1, name: sick, severity: critical}
            exp_annotations:
              summary: sick (a1) holds workers, and has made no step for 30 minutes.
              action: raykiln logs a1
  - name: LossNotFinite
    interval: 1m
    input_series:
      - {series: 'ray_raykiln_diverged{run="a1", name="sick"}', values: "0 0 0 1 stale"}
      - {series: 'ray_raykiln_diverged{run="b2", name="well"}', values: "0x12"}
    alert_rule_test:
      - {alertname: LossNotFinite, eval_time: 2m, exp_alerts: []}
      - alertname: LossNotFinite
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: a1, name: sick, severity: critical}
            exp_annotations:
              summary: sick (a1) has diverged.
              action: raykiln status a1
  - name: RestartLoop
    interval: 1m
    input_series:
      - {series: 'ray_raykiln_restarts{run="a1", name="sick"}', values: "0x40 1 2 3 3"}
      - {series: 'ray_raykiln_restarts{run="b2", name="well"}', values: "0x4 1x4 2x29 3x4"}
    alert_rule_test:
      - {alertname: RestartLoop, eval_time: 42m, exp_alerts: []}
      - alertname: RestartLoop
        eval_time: 43m
        exp_alerts:
          - exp_labels: {run: a1, name: sick, severity: warning}
            exp_annotations:
              summary: sick (a1) has restarted three times in 30 minutes.
              action: raykiln status a1
  - name: CheckpointOld
    interval: 1m
    input_series:
      - {series: 'ray_raykiln_checkpoint_age_seconds{run="a1", name="sick"}', values: "0+60x70"}
      - {series: 'ray_raykiln_checkpoint_age_seconds{run="b2", name="well"}', values: "0+60x35 0+60x34"}
    alert_rule_test:
      - {alertname: CheckpointOld, eval_time: 59m, exp_alerts: []}
      - alertname: CheckpointOld
        eval_time: 62m
        exp_alerts:
          - exp_labels: {run: a1, name: sick, severity: warning}
            exp_annotations:
              summary: sick (a1) has trained for an hour without a checkpoint.
              action: Lower checkpoint.every, with raykiln stop and raykiln resume.
  - name: RunFailed
    interval: 1m
    input_series:
      - {series: 'ray_raykiln_failed{run="a1", name="sick"}', values: "0 0 0 1 stale"}
      - {series: 'ray_raykiln_failed{run="b2", name="well"}', values: "0x12"}
    alert_rule_test:
      - {alertname: RunFailed, eval_time: 2m, exp_alerts: []}
      - alertname: RunFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: a1, name: sick, severity: warning}
            exp_annotations:
              summary: sick (a1) has failed.
              action: raykiln status a1
  - name: MlflowBehind
    interval: 1m
    input_series:
      - {series: 'ray_raykiln_mirror_lag_seconds{run="a1", name="sick"}', values: "0+60x15"}
      - {series: 'ray_raykiln_mirror_lag_seconds{run="b2", name="well"}', values: "3x15"}
    alert_rule_test:
      - {alertname: MlflowBehind, eval_time: 9m, exp_alerts: []}
      - alertname: MlflowBehind
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: a1, name: sick, severity: warning}
            exp_annotations:
              summary: sick (a1) has not reached MLflow for ten minutes.
              action: raykiln doctor
