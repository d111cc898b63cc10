# Four hospitals and a server. consortium.md explains how to use it.

x-as-owner: &as-owner
  # Only until it has become the owner of the credentials.
  user: root
  cap_drop: [ALL]
  cap_add: [SETUID, SETGID, SETPCAP]

x-hospital: &hospital
  <<: *as-owner
  image: fedpace-client
  working_dir: /site
  entrypoint: [as-owner, /secrets, sh, -ec]
  command:
    - |
      [ -f data/schema.json ] ||
        fedpace prepare /table.csv -o data --label-column disease --users 1 --stratify --tf 0.75
      exec fedpace client --server server:8080 --credentials /secrets --policy /policy.toml \
        --data data --state state -o result --step-rate 100 --wait 600

services:
  server:
    <<: *as-owner
    image: fedpace-server
    entrypoint: [as-owner, /secrets, fedpace, server]
    command: /config.toml --nodes 4 --runs /runs --credentials /secrets --status-page 0.0.0.0:8081
    healthcheck:
      test: [CMD, as-owner, /secrets, fedpace, health, --credentials, /secrets]
    ports: ["127.0.0.1:${STATUS_PORT:-8081}:8081"]
    volumes:
      - ./secrets/server:/secrets:ro
      - ./consortium.toml:/config.toml:ro
      - ./runs:/runs

  north:
    <<: *hospital
    volumes:
      - ./secrets/north:/secrets:ro
      - ./hospitals/north.csv:/table.csv:ro
      - ./policy.toml:/policy.toml:ro
      - ./sites/north:/site

  south:
    <<: *hospital
    volumes:
      - ./secrets/south:/secrets:ro
      - ./hospitals/south.csv:/table.csv:ro
      - ./policy.toml:/policy.toml:ro
      - ./sites/south:/site

  east:
    <<: *hospital
    volumes:
      - ./secrets/east:/secrets:ro
      - ./hospitals/east.csv:/table.csv:ro
      - ./policy.toml:/policy.toml:ro
      - ./sites/east:/site

  west:
    <<: *hospital
    volumes:
      - ./secrets/west:/secrets:ro
      - ./hospitals/west.csv:/table.csv:ro
      - ./policy.toml:/policy.toml:ro
      - ./sites/west:/site
