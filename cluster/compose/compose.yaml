# Run ./new-secrets first. README.md has the steps.
name: raykiln

x-image: &image
  image: raykiln:0.1.0-${FLAVOUR:-cpu}
  pull_policy: never
  init: true
  restart: unless-stopped

x-s3-image: &s3-image
  build: {context: ../.., dockerfile: cluster/Dockerfile, target: s3}

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_DEFAULT_REGION: us-east-1

x-node: &node
  <<: *image
  shm_size: ${SHARED_MEMORY:-4gb}
  environment:
    <<: *s3
    AWS_ACCESS_KEY_ID: ${S3_KEY:?run ./new-secrets}
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run ./new-secrets}
    MLFLOW_TRACKING_USERNAME: jobs
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_JOBS_PASSWORD:?run ./new-secrets}
    RAY_AUTH_TOKEN: ${RAY_TOKEN:?run ./new-secrets}

services:
  head:
    <<: *node
    build: {context: ../.., dockerfile: cluster/Dockerfile, target: "${FLAVOUR:-cpu}"}
    hostname: head
    command: [raykiln, node, head, --listen, 0.0.0.0, --cpus, "0", --gpus, "0"]
    ports: ["${LISTEN:-127.0.0.1}:8265:8265"]
    # Its queue is there, so waiting and running jobs outlast a new container.
    volumes: ["head:/home/ray"]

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
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow], interval: 2s, retries: 30}

  s3:
    <<: *s3-image
    restart: unless-stopped
    command: [minio, server, --address, ":9000", /data]
    environment:
      MINIO_ROOT_USER: ${S3_KEY:?run ./new-secrets}
      MINIO_ROOT_PASSWORD: ${S3_SECRET:?run ./new-secrets}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["s3:/data"]
    ports: ["${LISTEN:-127.0.0.1}:9000:9000"]

  # Makes the bucket, and for MLflow keys that reach only its own prefix.
  bucket:
    <<: *s3-image
    restart: on-failure
    environment:
      MC_HOST_s3: http://${S3_KEY:?run ./new-secrets}:${S3_SECRET:?run ./new-secrets}@s3:9000
      MLFLOW_S3_KEY: ${MLFLOW_S3_KEY:?run ./new-secrets}
      MLFLOW_S3_SECRET: ${MLFLOW_S3_SECRET:?run ./new-secrets}
    configs: [{source: mlflow_policy, target: /etc/mlflow/policy.json}]
    command:
      - sh
      - -ec
      - |
        mc ready s3
        mc mb --ignore-existing s3/raykiln
        mc admin policy create s3 mlflow /etc/mlflow/policy.json
        printenv MLFLOW_S3_KEY MLFLOW_S3_SECRET | mc admin user add s3
        mc admin policy attach s3 mlflow --user "$$MLFLOW_S3_KEY"
    depends_on: [s3]

  mlflow:
    <<: *image
    environment:
      <<: *s3
      AWS_ACCESS_KEY_ID: ${MLFLOW_S3_KEY:?run ./new-secrets}
      AWS_SECRET_ACCESS_KEY: ${MLFLOW_S3_SECRET:?run ./new-secrets}
      PGPASSWORD: ${POSTGRES_PASSWORD:?run ./new-secrets}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run ./new-secrets}
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow/auth.ini
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?run ./new-secrets}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    configs: [{source: mlflow_auth, target: /etc/mlflow/auth.ini}]
    networks: [default, database]
    command:
      - mlflow
      - server
      - --app-name=basic-auth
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

  # Gives MLflow the login `jobs`, so that no job needs the admin's.
  mlflow-login:
    <<: *image
    restart: on-failure
    environment:
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run ./new-secrets}
      JOBS_PASSWORD: ${MLFLOW_JOBS_PASSWORD:?run ./new-secrets}
    command:
      - python
      - -c
      - |
        import os
        from mlflow.exceptions import RestException
        from mlflow.server import get_app_client
        users, login = get_app_client("basic-auth", "http://mlflow:5000"), ("jobs", os.environ["JOBS_PASSWORD"])
        try:
            users.create_user(*login)
        except RestException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            users.update_user_password(*login)
    depends_on: [mlflow]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["../../dashboards/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [ray_token]
    networks: [default, dashboards]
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
    networks: [dashboards]
    volumes: ["../../dashboards/grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    ports: ["${LISTEN:-127.0.0.1}:3000:3000"]

# Only MLflow reaches its database, and Grafana reaches only Prometheus.
networks:
  database: {internal: true}
  dashboards: {}

configs:
  mlflow_policy: {file: ../mlflow-bucket-policy.json}
  # Whoever has a login may write to the team's experiments.
  mlflow_auth:
    content: |
      [mlflow]
      default_permission = EDIT
      database_uri = postgresql+psycopg2://mlflow@postgres/mlflow
      admin_username = admin
      auth_cache_ttl_seconds = 60

secrets:
  ray_token: {environment: RAY_TOKEN}

volumes: {head: {}, postgres: {}, s3: {}, prometheus: {}, grafana: {}}
