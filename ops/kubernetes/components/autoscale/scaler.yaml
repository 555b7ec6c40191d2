apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: ticket-worker
spec:
  scaleTargetRef:
    name: ticket-worker
  minReplicaCount: 1
  maxReplicaCount: 6 # KEDA also stops at the number of partitions
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Lag is near zero whenever the workers keep up, so shed them one at a time.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: TICKET_WORKER_BROKERS
        consumerGroupFromEnv: TICKET_WORKER_GROUP
        topicFromEnv: TICKET_WORKER_INPUT_TOPIC
        offsetResetPolicy: earliest
        lagThreshold: "1000"
