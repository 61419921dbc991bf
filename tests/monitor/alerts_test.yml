rule_files:
  - ../../serving/monitoring/alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'labelguard_over_budget{job="strict"}', values: 0 0 1x20}
      - {series: 'labelguard_budget_auc{job="strict"}', values: 0.7x22}
      - {series: 'labelguard_leak_auc{job="strict", attack="residual"}', values: 0.99x22}
      - {series: 'labelguard_leak_chance_auc{job="strict", attack="residual"}', values: 0.53x22}
      - {series: 'labelguard_leak_auc{job="free", attack="residual"}', values: 0.99x22}
      - {series: 'labelguard_leak_chance_auc{job="free", attack="residual"}', values: 0.53x22}
      - {series: 'labelguard_leak_auc{job="rare", attack="norm"}', values: 0.8x22}
      - {series: 'labelguard_leak_chance_auc{job="rare", attack="norm"}', values: 0.9x22}
      - {series: 'labelguard_last_report_timestamp_seconds{job="free"}', values: 0x22}
      - {series: 'labelguard_crafted_batches_total{job="free"}', values: 0x15 1x7}
      - {series: 'labelguard_crafted_batches_total{job="proven"}', values: 0x15 1x7}
      - {series: 'labelguard_proven_auc{job="proven"}', values: 0.73x22}
      - {series: 'labelguard_leak_auc{job="proven", attack="norm", includes_features="true"}', values: 0.94x22}
      - {series: 'labelguard_leak_chance_auc{job="proven", attack="norm", includes_features="true"}', values: 0.53x22}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="LabelLeakOverBudget", job="strict"}', value: 1}
          - {labels: '{alertname="LabelLeakHigh", job="free"}', value: 1}
          - {labels: '{alertname="LeakMonitorSilent", job="free"}', value: 1}
          - {labels: '{alertname="PartnerEmbeddingsLookCrafted", job="free"}', value: 1}
