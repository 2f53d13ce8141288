# API_KEY=... docker compose --file deploy/compose.yaml up
name: reprise

services:
  reprise:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --cache-url=valkey://valkey:6379
    environment:
      VLLM_API_KEY: ${API_KEY:?Set API_KEY to the key that clients are to send}
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]
    networks: [default, cache]
    depends_on:
      valkey: {condition: service_healthy}
    stop_grace_period: 130s # Running requests get 120.
    restart: unless-stopped

  # Whoever can write to it can change answers, so only the server can reach it.
  valkey:
    image: valkey/valkey:8
    command: [valkey-server, --maxmemory, 4gb, --maxmemory-policy, allkeys-lru, --save, ""]
    networks: [cache]
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 5s
    restart: unless-stopped

networks:
  cache: {internal: true}

volumes:
  data:
