# deploy/make-certificates.sh deploy/certificates
# DCQ_USER=$(id -u) docker compose -f deploy/compose.yaml up --scale worker=4
name: dcq

x-node: &node
  image: dcq-dask
  user: ${DCQ_USER:?Set DCQ_USER to the id of the user who owns the certificates}
  restart: unless-stopped
  init: true

services:
  scheduler:
    <<: *node
    build: { context: .., dockerfile: deploy/Dockerfile }
    # The dashboard must listen beyond the container's own loopback to be published on the host's.
    command: [dcq-node, /certificates, scheduler, --dashboard-address, "0.0.0.0:8787"]
    ports: ["8786:8786", "127.0.0.1:8787:8787"]
    volumes: ["./certificates/scheduler:/certificates:ro"]

  worker:
    <<: *node
    pull_policy: never
    command: [dcq-node, /certificates, worker, "tls://scheduler:8786"]
    depends_on: [scheduler]
    mem_limit: ${DCQ_WORKER_MEMORY:-8g}
    cpus: ${DCQ_WORKER_CORES:-2}
    volumes: ["./certificates/worker:/certificates:ro"]
