apiVersion: 1
providers:
  - name: Syncline
    type: file
    options:
      path: /etc/grafana/dashboards
