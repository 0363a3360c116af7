# Copy .env.example to .env, fill it in, then run: docker compose up --build
name: wsmial

x-backend: &backend
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      TORCH: ${TORCH:-cpu}
  environment:
    LABEL_STUDIO_URL: http://label-studio:8080
    LABEL_STUDIO_API_KEY: ${STUDIO_TOKEN:?Set STUDIO_TOKEN in .env}
    WSMIAL_PASSWORD: ${BACKEND_PASSWORD:?Set BACKEND_PASSWORD in .env}
    WSMIAL_STUDIO_PUBLIC_URL: ${STUDIO_PUBLIC_URL:-http://localhost:8080}
    HF_ENDPOINT: ${HF_ENDPOINT:-https://huggingface.co}

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?Set DATABASE_PASSWORD in .env}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 5s

  label-studio:
    image: heartexlabs/label-studio:1.23.2
    restart: unless-stopped
    command: [label-studio, start, --no-browser, --enable-legacy-api-token]
    depends_on:
      database: {condition: service_healthy}
    ports: ["${STUDIO_ADDRESS:-127.0.0.1}:8080:8080"]
    volumes: [label-studio:/label-studio/data]
    # Each file of an upload stays open until the last has arrived.
    ulimits: {nofile: 16384}
    environment:
      DJANGO_DB: default
      POSTGRE_HOST: database
      POSTGRE_PORT: "5432"
      POSTGRE_NAME: postgres
      POSTGRE_USER: postgres
      POSTGRE_PASSWORD: ${DATABASE_PASSWORD}
      LABEL_STUDIO_USERNAME: ${STUDIO_EMAIL:?Set STUDIO_EMAIL in .env}
      LABEL_STUDIO_PASSWORD: ${STUDIO_PASSWORD:?Set STUDIO_PASSWORD in .env}
      LABEL_STUDIO_USER_TOKEN: ${STUDIO_TOKEN}
      DISABLE_SIGNUP_WITHOUT_LINK: "true"
      COLLECT_ANALYTICS: "false"
      LATEST_VERSION_CHECK: "false"
      SENTRY_DSN: ""
      FRONTEND_SENTRY_DSN: ""
      # The Import page sends all its photos in one request. The defaults are 100 and 250 MB.
      DATA_UPLOAD_MAX_NUMBER_FILES: "5000"
      DATA_UPLOAD_MAX_MEMORY_SIZE: ${UPLOAD_BYTES:-1000000000}
      # Every address stays banned but the backend's, 172.29.90.200.
      USE_DEFAULT_BANNED_SUBNETS: "false"
      USER_ADDITIONAL_BANNED_SUBNETS: 0.0.0.0/1,192.0.0.0/2,128.0.0.0/3,176.0.0.0/4,160.0.0.0/5,168.0.0.0/6,174.0.0.0/7,173.0.0.0/8,172.128.0.0/9,172.64.0.0/10,172.32.0.0/11,172.0.0.0/12,172.16.0.0/13,172.24.0.0/14,172.30.0.0/15,172.28.0.0/16,172.29.128.0/17,172.29.0.0/18,172.29.96.0/19,172.29.64.0/20,172.29.80.0/21,172.29.92.0/22,172.29.88.0/23,172.29.91.0/24,172.29.90.0/25,172.29.90.128/26,172.29.90.224/27,172.29.90.208/28,172.29.90.192/29,172.29.90.204/30,172.29.90.202/31,172.29.90.201/32,::/0
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
      interval: 5s
      start_period: 5m

  backend:
    <<: *backend
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: [backend:/data]
    networks:
      default: {ipv4_address: 172.29.90.200}

  setup:
    <<: *backend
    command: [setup, /photos, --backend-url, "http://backend:9090"]
    volumes:
      - backend:/data
      - ${PHOTOS:?Set PHOTOS in .env}:/photos:ro
    healthcheck: {disable: true}
    depends_on:
      label-studio: {condition: service_healthy}
      backend: {condition: service_healthy}

networks:
  default:
    ipam:
      config: [{subnet: 172.29.90.0/24, ip_range: 172.29.90.0/25}]

volumes:
  database:
  label-studio:
  backend:
