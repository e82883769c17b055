"""What a submitted job runs on the cluster: `python -m raywake_service.cli.job_entry train|tune|doctor`."""

import json
import sys

from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake_service.cli import app, tune
from raywake_service.cluster import job_payload
from raywake_service.config.redaction import redact, register_secret
from raywake_service.console.exit_status import run_command
from raywake_service.jobs.probe import PREFIX


def run() -> None:
    register_secret(keys := job_payload.unpack())
    if keys is not None and sys.argv[1] == "tune":
        from raywake_service.sweep.plan import SweepPlan

        tune.run_and_print(SweepPlan(**keys), "auto")
        return
    config = None if keys is None else validate(Config, keys)
    if config is not None and sys.argv[1] == "train":
        app.launch_and_print(config, "auto")
        return
    from raywake_service.cluster.session import Cluster
    from raywake_service.doctor.checks import on_the_cluster

    with Cluster(0, "auto") as cluster:
        cluster.start()
        results = [item._replace(text=redact(item.text)) for item in on_the_cluster(config)]
    print(PREFIX + json.dumps(results))


if __name__ == "__main__":
    run_command(run)
