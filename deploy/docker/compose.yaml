# A sample cluster that forms by itself, replicates a database under load, and is monitored.
#
#   docker compose --file deploy/docker/compose.yaml up --build --detach
#
# Only Grafana and Prometheus can be reached from outside, and only on loopback.

x-node: &node
  image: ${SYNCLINE_IMAGE:-syncline}
  pull_policy: never
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [cluster]
  environment:
    SYNCLINE_METRICS: 0.0.0.0:9420
    PGPASSWORD: ${SAMPLE_PASSWORD:-sample}

x-joining: &joining
  <<: *node
  depends_on:
    form: {condition: service_completed_successfully}

x-sample: &sample
  image: ${POSTGRES_IMAGE:-postgres:18}
  restart: unless-stopped
  init: true
  user: postgres
  networks: [cluster]
  entrypoint: [bash, /sample]
  environment:
    PGPASSWORD: ${SAMPLE_PASSWORD:-sample}

x-database: &database
  <<: *sample
  healthcheck:
    test: [CMD, pg_isready, --host, 127.0.0.1]
    interval: 2s
    retries: 60

services:
  c1:
    <<: *node
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      args: [BUILD_BASE, RUNTIME_BASE, BINARY, PG_MAJOR]
    command: coordinator --name c1 --listen 0.0.0.0:7420 --advertise c1:7420 --init
    volumes: ["c1:/var/lib/syncline"]
  c2:
    <<: *joining
    command: coordinator --name c2 --listen 0.0.0.0:7420 --advertise c2:7420 --join-file /tokens/c2
    volumes: ["c2:/var/lib/syncline", "tokens:/tokens:ro"]
  c3:
    <<: *joining
    command: coordinator --name c3 --listen 0.0.0.0:7420 --advertise c3:7420 --join-file /tokens/c3
    volumes: ["c3:/var/lib/syncline", "tokens:/tokens:ro"]
  a1:
    <<: *joining
    command: agent --name a1 --listen 0.0.0.0:7420 --advertise a1:7420 --join-file /tokens/a1
    volumes: ["a1:/var/lib/syncline", "tokens:/tokens:ro"]
  w1:
    <<: *joining
    command: worker --name w1 --listen 0.0.0.0:7420 --advertise w1:7420 --join-file /tokens/w1
    volumes: ["w1:/var/lib/syncline", "tokens:/tokens:ro"]
  w2:
    <<: *joining
    command: worker --name w2 --listen 0.0.0.0:7420 --advertise w2:7420 --join-file /tokens/w2
    volumes: ["w2:/var/lib/syncline", "tokens:/tokens:ro"]

  form:
    <<: *node
    restart: "no"
    entrypoint: [sh, /form]
    healthcheck: {disable: true}
    volumes: ["c1:/founder:ro", "tokens:/var/lib/syncline", "./form:/form:ro", "./links.toml:/links.toml:ro"]
    depends_on:
      c1: {condition: service_healthy}
      source: {condition: service_healthy}
      target: {condition: service_healthy}

  source:
    <<: *database
    command: source
    volumes: ["source:/var/lib/postgresql", "./sample:/sample:ro"]
  target:
    <<: *database
    command: target
    volumes: ["target:/var/lib/postgresql", "./sample:/sample:ro"]
  load:
    <<: *sample
    command: load
    volumes: ["./sample:/sample:ro"]
    depends_on:
      source: {condition: service_healthy}

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus}
    restart: unless-stopped
    user: nobody
    entrypoint: [prometheus, --config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    command: []
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    networks: [cluster, monitoring]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana}
    restart: unless-stopped
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/syncline.json
    volumes: ["../grafana/provisioning:/etc/grafana/provisioning:ro", "../grafana/dashboards:/etc/grafana/dashboards:ro"]
    networks: [monitoring]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]

networks:
  cluster: {internal: true}
  monitoring: {}

volumes: {c1: {}, c2: {}, c3: {}, a1: {}, w1: {}, w2: {}, tokens: {}, source: {}, target: {}, prometheus: {}}
