"""The process that holds the cluster of `many_nodes`. It takes orders on its standard input."""

import json
import shlex
import sys
import time
import uuid
from contextlib import suppress

import psutil


def kill_family(parent):
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()


class Keeper:
    def __init__(self):
        from ray.cluster_utils import Cluster

        self.cluster, self.nodes = Cluster(enable_token_auth=True), {}

    def add(self, own_folder, options):
        from ray._private import services

        start = services.ConsolePopen
        if own_folder:
            mount = f'mount -t tmpfs none {shlex.quote(own_folder)} && exec "$@"'
            wrapper = ["unshare", "--mount", "sh", "-c", mount, "-"]
            services.ConsolePopen = lambda command, **more: start([*wrapper, *command], **more)
        try:
            files = (
                f"files-{uuid.uuid4().hex[:8]}"  # as on a machine of its own, or pip installs would collide
            )
            node = self.cluster.add_node(object_store_memory=2**27, runtime_env_dir_name=files, **options)
        finally:
            services.ConsolePopen = start
        self.nodes[node.node_id] = node
        return node.node_id

    def kill(self, node):
        """All its processes at once, as when a machine goes."""
        if node not in self.nodes:
            return
        raylet = self.nodes[node].all_processes["raylet"][0].process
        with suppress(psutil.Error):  # a drained node ends by itself
            kill_family(psutil.Process(raylet.pid))
        self.cluster.worker_nodes.remove(self.nodes.pop(node))

    def await_deaths(self):
        from ray._raylet import GcsClient

        gcs = GcsClient(address=self.cluster.address)
        while sum(node.state == node.ALIVE for node in gcs.get_all_node_info().values()) > len(self.nodes):
            time.sleep(0.2)

    def give_notice(self, node):
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline = round((time.time() + 120) * 1000)
        gcs = GcsClient(address=self.cluster.address)
        assert gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "a test", deadline)[0]


if __name__ == "__main__":
    keeper = Keeper()
    for name, *arguments in map(json.loads, sys.stdin):
        print("=" + json.dumps(getattr(keeper, name)(*arguments)), flush=True)
