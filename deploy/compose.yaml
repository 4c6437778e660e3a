# GYROSCAN_API_KEY=... GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up -d
name: gyroscan

services:
  gyroscan:
    build: ..
    image: gyroscan:0.7.0
    environment:
      GYROSCAN_API_KEY: ${GYROSCAN_API_KEY:?set the key that clients must send}
      GYROSCAN_HISTORY: /data/history
      GYROSCAN_REDIS_URL: redis://redis:6379/0
    ports: ["3000:3000"]
    volumes: ["models:/data"]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 70s
    logging: {driver: local}

  redis:
    image: redis:7.2-alpine
    command: [--save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set a password for Grafana's admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports: ["127.0.0.1:3001:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/gyroscan.yaml:ro
      - ./grafana/dashboard.json:/dashboards/gyroscan.json:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
