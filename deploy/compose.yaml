services:
  batchproof:
    build: ..
    image: batchproof:0.1.0
    ports:
      - "127.0.0.1:8000:8000"
    environment:
      BATCHPROOF_DEVICE: cuda
      BATCHPROOF_API_KEY: ${BATCHPROOF_API_KEY:?set it to the key that clients must send}
      BATCHPROOF_DECISION_LOG: /decisions
    volumes:
      - ../models:/models:ro
      - decisions:/decisions
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    restart: unless-stopped
    stop_grace_period: 75s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  decisions:
