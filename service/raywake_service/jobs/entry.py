"""What a submitted job runs on the cluster: `python -m raywake_service.jobs.entry train|doctor`."""

import json
import sys

from raywake.config import Config
from raywake.validation import validate
from raywake_service import cli
from raywake_service.concealment import conceal, remember
from raywake_service.jobs import parcel
from raywake_service.jobs.probe import PREFIX


def run() -> None:
    remember(keys := parcel.unpack())
    config = None if keys is None else validate(Config, keys)
    if config is not None and sys.argv[1] == "train":
        cli.launch_and_print(config, "auto")
        return
    from raywake_service.checks import on_the_cluster
    from raywake_service.cluster import Cluster

    with Cluster(0, "auto") as cluster:
        cluster.start()
        findings = [item._replace(text=conceal(item.text)) for item in on_the_cluster(config)]
    print(PREFIX + json.dumps(findings))


if __name__ == "__main__":
    cli.run_command(run)
