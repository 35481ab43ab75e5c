# A local MinIO for those who prefer Docker to infra/minio:
#
#   docker compose -f infra/compose.yaml up -d
#   AWS_ACCESS_KEY_ID=tierlog AWS_SECRET_ACCESS_KEY=tierlog-secret AWS_REGION=us-east-1 \
#     cargo run --release -- serve --bucket s3://tierlog --s3-endpoint http://127.0.0.1:9000 \
#     --data-dir tierlog-minio/compose-data
#
# No test runs this file. MinIO's images left Docker Hub in September 2026; its own repository on
# Quay was reported then to serve this, its last release there. infra/s3-server reads the pin.
name: tierlog
services:
  minio:
    image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
    command: server /data
    environment:
      MINIO_ROOT_USER: tierlog
      MINIO_ROOT_PASSWORD: tierlog-secret
      MINIO_UPDATE: "off"
    ports:
      - 127.0.0.1:9000:9000
    volumes:
      - objects:/data
volumes:
  objects:
