# One machine with GPUs. There are no default passwords: set POSTGRES_PASSWORD (letters and digits), S3_ACCESS_KEY
# and S3_SECRET_KEY in the environment or in infra/deploy/.env. Ports are published on loopback only.
name: mcts-dpo

x-s3: &s3
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set S3_ACCESS_KEY}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set S3_SECRET_KEY}
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://s3:8333

x-image: &image
  image: mcts-dpo
  build: {context: ../.., dockerfile: infra/deploy/Dockerfile}
  init: true
  restart: unless-stopped

x-worker: &worker
  <<: *image
  environment:
    <<: *s3
    PREFECT_API_URL: http://prefect:4200/api
    MLFLOW_TRACKING_URI: http://mlflow:5000
    HF_TOKEN:
  volumes: [workers:/data]
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_DB: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/mlflow.sql}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres], interval: 5s, retries: 20}

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -dir=/data -s3 -master.telemetry=false -volume.max=0
    environment: *s3
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck: {test: [CMD, wget, -q, --spider, "http://s3:8333/healthz"], interval: 5s, retries: 30}

  prefect:
    <<: *image
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_HOME: /data/prefect
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://postgres:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /data/ui
    ports: ["127.0.0.1:4200:4200"]
    volumes: [prefect:/data]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/ready')"]
      interval: 5s
      retries: 60

  mlflow:
    <<: *image
    command: mlflow server --host 0.0.0.0 --artifacts-destination s3://mlflow --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://postgres:${POSTGRES_PASSWORD:?}@postgres/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}

  setup:
    <<: *worker
    restart: "no"
    command:
      - sh
      - -ec
      - |
        python -c "
        import boto3
        s3 = boto3.client('s3')
        for name in {'runs', 'mlflow'} - {bucket['Name'] for bucket in s3.list_buckets()['Buckets']}:
            s3.create_bucket(Bucket=name)"
        mcts-dpo deploy --pool cpu --pool gpu
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_healthy}

  cpu-worker:
    <<: *worker
    command: prefect worker start --pool cpu --type process

  gpu-worker:
    <<: *worker
    command: prefect worker start --pool gpu --type process --limit 1
    shm_size: 16g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

configs:
  databases:
    content: CREATE DATABASE mlflow;

volumes: {postgres: {}, prefect: {}, s3: {}, workers: {}}
