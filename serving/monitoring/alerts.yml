# Alert rules for tf_labelguard's PrometheusSink. docs/monitor.md explains each metric.
groups:
  - name: labelguard
    rules:
      - alert: LabelLeakOverBudget
        # The monitor has already ruled out sampling error. Under a guard with a proof it judges that proof.
        expr: labelguard_over_budget == 1
        labels:
          severity: critical
        annotations:
          summary: An attack on the gradients, or the guard's proof, is above the leak budget.
          description: Stop the job. Its log names the cause and the remedy.

      - alert: LabelLeakHigh
        # For jobs with no budget and no proof: a gradient attack is 0.2 above what chance gives.
        expr: |
          (
            labelguard_leak_auc{attack=~"norm|direction|spectral|residual", includes_features=""}
            - labelguard_leak_chance_auc > 0.2
          ) unless ignoring (attack) labelguard_budget_auc
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.attack }} attack reads labels from the gradients.
          description: Strengthen the guard, and give the monitor a budget.

      - alert: PartnerEmbeddingsLookCrafted
        expr: increase(labelguard_crafted_batches_total[15m]) > 0 unless labelguard_proven_auc
        labels:
          severity: warning
        annotations:
          summary: The partner's embeddings look crafted to read labels.
          description: Check the monitor's log, and prefer a guard with a proof.

      - alert: LeakMonitorSilent
        expr: time() - labelguard_last_report_timestamp_seconds > 900
        labels:
          severity: warning
        annotations:
          summary: The leak monitor has not reported for 15 minutes.
          description: Training has stalled or ended, or runs unwatched.
