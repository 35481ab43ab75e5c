"""History in MinIO, beside the first release, which stored it as it was. Default settings."""

from ..brokers import new_minio
from ..plan import Plan
from ..releases import releases
from ..results import Results
from . import cold, search, stored


def run(plan: Plan, results: Results) -> None:
    binaries = releases()
    for part in (stored.shares, stored.uploads, cold.run, search.run, stored.rewrites):
        with plan.directory() as directory, new_minio(directory) as minio:
            part(plan, binaries, minio, results)
