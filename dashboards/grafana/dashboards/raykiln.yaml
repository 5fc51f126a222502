apiVersion: 1
providers:
  - name: Raykiln
    folder: Raykiln
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
