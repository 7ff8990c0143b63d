# For clusters/local-head.sh. Copy ~/.ray/auth_token into this folder, or change the path below.
global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ray
    authorization: {credentials_file: auth_token}
    static_configs:
      - targets: ["127.0.0.1:8080"]
