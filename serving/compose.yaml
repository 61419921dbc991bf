# EXPORTS_OWNER="$(id -u):$(id -g)" docker compose -f serving/compose.yaml up --build
services:
  extractor:
    build:
      context: ..
      dockerfile: serving/Dockerfile
      args:
        BATCHING: ${BATCHING:-batching.config} # For images or text, batching-backbone.config.
    user: ${EXPORTS_OWNER:-65534:65534} # The mounted exports may be readable by their owner alone.
    # Requests hold raw records and their seeds, and these ports have no TLS, so they stay on loopback.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - ../extractor:/models/extractor:ro # New versions are picked up without a restart.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    restart: unless-stopped
