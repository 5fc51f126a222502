global:
  # A driver that has ended is gone from Ray's export some 20 seconds later.
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ray
    # Both the list of nodes and each node ask for the cluster's token.
    authorization: {type: Bearer, credentials_file: /run/secrets/ray_token}
    http_sd_configs:
      - url: http://head:8265/api/prometheus/sd
        refresh_interval: 10s
        authorization: {type: Bearer, credentials_file: /run/secrets/ray_token}
