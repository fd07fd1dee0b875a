# The Compose cluster's. For your own, change the targets. Each cluster needs a job whose name starts with "syncline".
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: syncline
    static_configs:
      - targets: ["c1:9420", "c2:9420", "c3:9420", "a1:9420", "w1:9420", "w2:9420"]
