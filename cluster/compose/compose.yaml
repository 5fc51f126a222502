# Run ./new-secrets first. README.md has the steps.
name: raykiln

x-image: &image
  image: raykiln:0.1.0-${FLAVOUR:-cpu}
  pull_policy: never
  init: true
  restart: unless-stopped

x-storage: &storage
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: ${S3_KEY:?run ./new-secrets}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run ./new-secrets}
  AWS_DEFAULT_REGION: us-east-1

x-node: &node
  <<: *image
  shm_size: ${SHARED_MEMORY:-4gb}
  environment:
    <<: *storage
    RAY_AUTH_TOKEN: ${RAY_TOKEN:?run ./new-secrets}

services:
  head:
    <<: *node
    build: {context: ../.., dockerfile: cluster/Dockerfile, target: "${FLAVOUR:-cpu}"}
    hostname: head
    command: [raykiln, node, head, --listen, 0.0.0.0, --cpus, "0", --gpus, "0"]
    ports: ["${LISTEN:-127.0.0.1}:8265:8265"]

  worker:
    <<: *node
    command: [raykiln, node, join, head]
    depends_on: [head]
    deploy:
      replicas: ${WORKERS:-1}

  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./new-secrets}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow], interval: 2s, retries: 30}

  s3:
    build: {context: ../.., dockerfile: cluster/Dockerfile, target: s3}
    restart: unless-stopped
    command: [minio, server, --address, ":9000", /data]
    environment:
      MINIO_ROOT_USER: ${S3_KEY:?run ./new-secrets}
      MINIO_ROOT_PASSWORD: ${S3_SECRET:?run ./new-secrets}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["s3:/data"]
    ports: ["${LISTEN:-127.0.0.1}:9000:9000"]

  bucket:
    <<: *image
    restart: on-failure
    environment: *storage
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "raykiln" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="raykiln")
    depends_on: [s3]

  mlflow:
    <<: *image
    environment:
      <<: *storage
      PGPASSWORD: ${POSTGRES_PASSWORD:?run ./new-secrets}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=s3://raykiln/mlflow
      # MLflow compares the port too.
      - --allowed-hosts=mlflow,mlflow:*,localhost:*,127.0.0.1:*,${PUBLIC_HOST:-localhost}:*
      - --cors-allowed-origins=http://${PUBLIC_HOST:-localhost}:5000
    ports: ["${LISTEN:-127.0.0.1}:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["../../dashboards/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [ray_token]
    ports: ["${LISTEN:-127.0.0.1}:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./new-secrets}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes: ["../../dashboards/grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    ports: ["${LISTEN:-127.0.0.1}:3000:3000"]

secrets:
  ray_token: {environment: RAY_TOKEN}

volumes: {postgres: {}, s3: {}, prometheus: {}, grafana: {}}
