services:
  minio:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
