apiVersion: apps/v1
kind: Deployment
metadata:
  name: ticket-worker
spec:
  template:
    spec:
      securityContext:
        fsGroup: 10001
      volumes:
        - name: kafka
          secret: {secretName: ticket-worker-kafka, defaultMode: 288} # octal 440
      containers:
        - name: worker
          volumeMounts:
            - {name: kafka, mountPath: /etc/ticket-worker/kafka, readOnly: true}
          env:
            - name: TICKET_WORKER_KAFKA_PROPERTY
              value: |
                security.protocol=SASL_SSL
                sasl.mechanism=SCRAM-SHA-512
                ssl.ca.location=/etc/ticket-worker/kafka/ca.crt
            - name: TICKET_WORKER_KAFKA_SECRET
              value: |
                sasl.username=/etc/ticket-worker/kafka/username
                sasl.password=/etc/ticket-worker/kafka/password
