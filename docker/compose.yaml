# A head, two CPU workers, S3 and the team service on one machine. docs/deploying.md has the commands.
name: raywake

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose any name}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a password}

x-node: &node
  image: raywake:0.1.0-cpu
  pull_policy: never
  init: true
  shm_size: 3gb  # Ray's object store, and the batches of loader workers
  environment: &node-environment
    <<: *s3-keys
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_EC2_METADATA_DISABLED: "true"
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?make one with openssl rand -hex 32}

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    # Inside the container the dashboard must listen on all interfaces, for the published port to reach it.
    command: ray start --head --block --num-cpus=0 --object-store-memory=1000000000 --dashboard-host=0.0.0.0
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check]
      interval: 10s
      timeout: 20s
      start_period: 60s
    depends_on:
      s3: {condition: service_healthy}

  worker:
    <<: *node
    command: ray start --address=head:6379 --block --num-cpus=2 --object-store-memory=1000000000
    deploy: {replicas: 2}
    stop_grace_period: 40s  # on SIGTERM Ray gives its jobs 30 s of notice
    depends_on:
      head: {condition: service_healthy}

  service:
    <<: *node
    command: raywake serve --host=0.0.0.0 --address=http://head:8265 --store=s3://runs/team --data-root=s3://runs/data --max-workers=4
    environment:
      <<: *node-environment
      RAYWAKE_TOKEN: ${RAYWAKE_TOKEN:?make another with openssl rand -hex 32}
    ports: ["127.0.0.1:8266:8266"]
    depends_on:
      head: {condition: service_healthy}

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -ip=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -master.telemetry=false -master.volumeSizeLimitMB=1024 -master.volumePreallocate=false -volume.max=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:  # it passes once the bucket is there
      test: [CMD-SHELL, "echo s3.bucket.list | weed shell | grep -qw runs || { echo s3.bucket.create -name runs | weed shell; false; }"]
      interval: 10s
      timeout: 20s
      start_period: 60s

volumes:
  s3:
