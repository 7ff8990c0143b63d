groups:
  - name: orchestrator
    rules:
      - alert: NoRecentCommit
        # Set the bound to about three times your interval between saves.
        expr: max by (run) (ray_orchestrator_last_commit_age_seconds) > 3600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has committed nothing for {{ $value | humanizeDuration }}"
          description: "`orchestrator status` shows the save in flight, and whom it waits for."
      - alert: SavesFailing
        # By time stamp and not by counter, since a failure often ends the process that counts.
        expr: time() - max by (run) (max_over_time(ray_orchestrator_last_failure_timestamp_seconds[30m])) < 1800
        labels: {severity: critical}
        annotations:
          summary: "A save, export or restore of {{ $labels.run }} failed {{ $value | humanizeDuration }} ago"
          description: "The failed task in the Ray dashboard names the DAG step and the rank."
      - alert: RestartingOften
        expr: max by (run) (max_over_time(ray_orchestrator_restarts[1h])) - min by (run) (min_over_time(ray_orchestrator_restarts[1h])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has restarted {{ $value }} times within an hour"
          description: "The job's log gives the cause of each restart."
      - alert: TrainingStuck
        # The first long evaluation of a job counts too. Raise `for` to outlast yours.
        expr: max by (run) (ray_orchestrator_stuck) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A step of {{ $labels.run }} is taking far longer than its steps do"
          description: "`orchestrator status` names the ranks that hold it up, and shows their stacks."
