# Kafka, a worker, sample tickets, Prometheus and Grafana, for one machine. See docs/deploy.md.
name: ticket-worker

x-product: &product
  build: .
  environment:
    TICKET_WORKER_BROKERS: kafka:19092
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true

x-sender: &sender
  <<: *product
  healthcheck:
    disable: true
  depends_on:
    worker:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.1.1
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LISTENERS: HOST://:9092,COMPOSE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:${KAFKA_PORT:-9092},COMPOSE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,COMPOSE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: COMPOSE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    healthcheck:
      # Kafka's own tools would start a JVM for every check.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]
      interval: 2s
      start_period: 90s

  # It publishes no port and has no fixed name, so that `--scale worker=3` works.
  worker:
    <<: *product
    command:
      - run
      - --create-topics
      - --route=billing=tickets.billing
      - --route=technical=tickets.technical
      - --route=escalation=tickets.escalation
      - --review-topic=tickets.review
    restart: unless-stopped
    stop_grace_period: 35s # longer than --drain-timeout-s
    depends_on:
      kafka:
        condition: service_healthy

  sample:
    <<: *sender
    command: [send, --sample]

  load:
    <<: *sender
    profiles: [load]
    entrypoint: [sh, -c]
    command: ["while ticket-worker send --sample --rate ${LOAD_RATE:-20}; do :; done"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./ops/prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./ops/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./ops/grafana/dashboards:/etc/grafana/dashboards:ro
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ticket-worker.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    depends_on: [prometheus]

volumes:
  kafka:
