# Scrapes one training process on this host.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: labelguard
    static_configs:
      - targets: ["127.0.0.1:9464"]
