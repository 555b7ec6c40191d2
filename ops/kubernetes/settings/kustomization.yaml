# Shared by the workers, the scaler and the backfill. A change here rolls the pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: ticket-worker
    literals:
      - TICKET_WORKER_BROKERS=kafka:9092
      - TICKET_WORKER_INPUT_TOPIC=tickets
      - TICKET_WORKER_GROUP=ticket-worker
      # The scaler's offsetResetPolicy must say the same.
      - TICKET_WORKER_START_FROM=earliest
      # Records in flight count as lag, so the scaler's lagThreshold must be higher.
      - TICKET_WORKER_MAX_IN_FLIGHT=256
      # The pod's grace period must be longer.
      - TICKET_WORKER_DRAIN_TIMEOUT_S=25
