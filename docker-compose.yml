# A server, two fast clients and two throttled ones. docs/how-to/containers.md explains the variables.

x-build: &build
  context: .
  args:
    BASE_IMAGE: ${FEDPACE_BASE_IMAGE:-python:3.11-slim}

x-client: &client
  image: fedpace-client
  # A shell, to wait for its credentials, and to give a flag only if its variable is set.
  entrypoint:
    - sh
    - -c
    - timeout 300 sh -c 'until [ -s /secrets/authority.pem ]; do sleep 0.2; done' &&
      exec fedpace client --server=server:8080 --wait=300
      $${FEDPACE_DATA:+--data=/data} $${FEDPACE_MODEL:+--model=/experiment/model.py:build} "$$@"
    - client
  environment:
    FEDPACE_CREDENTIALS: /secrets
    FEDPACE_DATA: ${FEDPACE_DATA:-}
    FEDPACE_MODEL: ${FEDPACE_MODEL:-}
  volumes:
    - node-secrets:/secrets:ro
    - node-state:/state
    - ${FEDPACE_DATA:-./docker}:/data:ro
    - &model ${FEDPACE_MODEL:-/dev/null}:/experiment/model.py:ro
  cap_drop: [ALL]
  deploy:
    replicas: 2

services:
  server:
    image: fedpace-server
    build:
      <<: *build
      dockerfile: Dockerfile.server
    # Only until it has made its credentials and become the owner of ./runs.
    user: root
    cap_drop: [ALL]
    cap_add: [SETUID, SETGID, SETPCAP]
    entrypoint:
      - sh
      - -c
      - make-secrets /secrets /node-secrets && exec as-owner /runs fedpace server --runs=/runs "$$@"
        $${FEDPACE_DATA:+data.path=/data} $${FEDPACE_MODEL:+model.name=/experiment/model.py:build}
      - server
    command: --nodes=${FEDPACE_NODES:-4} /experiment/config.toml
    environment:
      FEDPACE_CREDENTIALS: /secrets
      FEDPACE_DATA: ${FEDPACE_DATA:-}
      FEDPACE_MODEL: ${FEDPACE_MODEL:-}
    volumes:
      - server-secrets:/secrets
      - node-secrets:/node-secrets
      - ./runs:/runs
      - ${FEDPACE_CONFIG:-./docker/experiment.toml}:/experiment/config.toml:ro
      - *model

  client:
    <<: *client
    build: &client-build
      <<: *build
      dockerfile: Dockerfile.client
    depends_on: [server]

  straggler:
    <<: *client
    image: fedpace-straggler
    build: *client-build
    command: --step-rate=${FEDPACE_STEP_RATE:-500}
    depends_on: [server]

volumes:
  server-secrets:
  node-secrets:
  node-state:
