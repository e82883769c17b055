"""Lets a task use Ray in a command that does not itself import it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import wrapt


@contextmanager
def ray_on_demand() -> Iterator[None]:
    """From the moment that Ray is imported, the rest of the block is as inside `with Cluster(0)`.

    So a Ray dataset starts a private Ray, which ends with the block, and not one that is open to the network.
    """
    is_open = True
    with ExitStack() as cleanup:

        def enter_cluster(_ray: object) -> None:
            if is_open:
                from raywake_service.cluster.session import Cluster

                cleanup.enter_context(Cluster(0))

        wrapt.register_post_import_hook(enter_cluster, "ray")
        try:
            yield
        finally:
            is_open = False


def connected_job_id() -> str | None:
    """Ray's id for this driver, if the process is connected to a Ray."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().get_job_id() if ray and ray.is_initialized() else None
