name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    env:
      UV_TORCH_BACKEND: cpu # the CUDA wheels would fill the runner's disk
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: "17"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/ticket-worker
          key: models-and-kafka-${{ hashFiles('constraints.txt', 'ops/broker/pom.xml') }}
      # The runner has kubectl and Compose. With Prometheus too, no deployment test skips.
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus
      - uses: mamba-org/setup-micromamba@v2 # for the Arm Python that runs under qemu
      - run: .ci/run

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker compose up --detach --build --scale worker=3
      - name: Wait until Prometheus sees three workers and their labels
        run: |
          query='count(up{job="ticket-worker"} == 1) == 3 and sum(ticket_worker_labels_total) > 0'
          for _ in $(seq 60); do
            curl -s 127.0.0.1:9090/api/v1/query --data-urlencode "query=$query" \
              | grep -q '"value"' && exit 0
            sleep 2
          done
          exit 1
      - run: curl --fail --retry 10 --retry-all-errors 127.0.0.1:3000/api/dashboards/uid/ticket-worker
      - if: failure()
        run: docker compose logs
