apiVersion: 1
providers:
  - name: ticket-worker
    type: file
    options:
      path: /etc/grafana/dashboards
