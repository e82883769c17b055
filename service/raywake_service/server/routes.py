"""The routes under /v1."""

import math
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from raywake.errors import InputError
from raywake.job import RECIPES
from raywake_service.config.compose import ready_configs
from raywake_service.config.redaction import redacted_config
from raywake_service.jobs.info import JobInfo
from raywake_service.pages.curves import POINTS, Metrics, read_metrics
from raywake_service.pages.pictures import Pictures, list_pictures, read_picture
from raywake_service.pages.views import Details, Kept, Log
from raywake_service.server.actions import Actions, RunActions
from raywake_service.server.admission import Admission, Changes, Order
from raywake_service.server.downloads import weights_of
from raywake_service.server.errors import Unknown
from raywake_service.server.job_queue import JobQueue, run_name
from raywake_service.server.run_store import ListQuery, Page, RunStore

READING_SECONDS = 0.35  # that one request spends on the parts of a history that are new to the service


@dataclass
class Services:
    admission: Admission
    queue: JobQueue
    store: RunStore

    @property
    def actions(self) -> RunActions:
        return RunActions(self.admission, self.queue, self.store)


class Offer(BaseModel):  # what the service allows; the API's OpenAPI document fixes this name
    store: str
    data_roots: list[str]
    tasks: list[str]
    configs: list[str]
    max_workers: int


class Valid(BaseModel):
    config: dict[str, Any]


class Started(BaseModel):
    name: str
    job: JobInfo


async def _services(request: Request) -> Services:
    return request.app.state.services


async def _path_in_store(
    name: str, folder: Annotated[str, Query(description="For a nested run, the path of its folder.")] = ""
) -> str:
    return f"{folder}/{name}" if folder else name


Service = Annotated[Services, Depends(_services)]
RunName = Annotated[str, Depends(_path_in_store)]
Step = Annotated[int | None, Query(ge=0, le=2**53)]
Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key", min_length=1, max_length=255, description="A repeat starts no second job."
    ),
]
_REPEATED: Any = {200: {"model": Started, "description": "An earlier request with this key started the job."}}
_BYTES, _PNG = "application/octet-stream", "image/png"
router = APIRouter()


@router.get("/service")
def describe_service(service: Service) -> Offer:
    """What a config may use here."""
    policy = service.admission.policy
    return Offer(
        store=str(policy.store),
        data_roots=[*policy.data_roots],
        tasks=[*RECIPES, *policy.tasks],
        configs=[*ready_configs()],
        max_workers=policy.max_workers,
    )


@router.post("/validate")
def validate_config(service: Service, order: Order) -> Valid:
    """Check what a submit would, and give the whole config. It takes no cluster."""
    return Valid(config=redacted_config(service.admission.checked(order)))


@router.post("/runs", status_code=201, responses=_REPEATED)
def submit_run(service: Service, order: Order, response: Response, key: Key = None) -> Started:
    """Start a job. If its run exists, the job resumes it."""
    job = service.queue.submit(lambda: service.admission.checked(order), order.job, key, order.model_dump())
    return _started(*job, response)


@router.post("/runs/{name}/resume", status_code=201, responses=_REPEATED)
def resume_run(
    service: Service, name: RunName, response: Response, changes: Changes | None = None, key: Key = None
) -> Started:
    """Start a job with the run's stored config."""
    config = service.actions.stored_config(name)
    overrides = changes.overrides if changes else []
    job = service.queue.submit(
        lambda: service.admission.resumed(name, config, overrides), None, key, [name, overrides]
    )
    return _started(*job, response)


def _started(job: JobInfo, is_new: bool, response: Response) -> Started:
    response.status_code = 201 if is_new else 200
    return Started(name=run_name(job), job=job)


@router.post("/runs/{name}/stop", status_code=202)
def stop_run(service: Service, name: RunName) -> JobInfo:
    """Tell its job to save after the current step, and end. This does not wait for that."""
    return service.queue.stop(service.actions.job_to_stop(name).id)


@router.get("/runs/{name}/actions")
def read_run_actions(service: Service, name: RunName) -> Actions:
    """Whether a stop or a resume would work now, and if not, why."""
    return service.actions.offered(name)


@router.get("/runs")
def list_runs(service: Service, query: Annotated[ListQuery, Query()]) -> Page:
    """By default those at the top of the store, in the order of their names."""
    return service.store.page(query)


@router.get("/runs/{name}")
def read_run(service: Service, name: RunName) -> Details:
    return service.store.details(name)


@router.get("/runs/{name}/metrics")
def read_run_metrics(
    service: Service,
    name: RunName,
    points: Annotated[int, Query(ge=4, le=10_000)] = POINTS,
    first: Step = None,
    last: Step = None,
) -> Metrics:
    """A series of more than `points` keeps its ends, and the lowest and highest value of each stretch."""
    span = -math.inf if first is None else first, math.inf if last is None else last
    if span[0] > span[1]:
        raise InputError(f"first: step {first} comes after last, which is {last}.")
    return read_metrics(service.store.folder(name), points, READING_SECONDS, span)


@router.get("/runs/{name}/images")
def list_images(service: Service, name: RunName) -> list[Pictures]:
    """The pictures that its task has logged, with the steps of each."""
    return list_pictures(service.store.folder(name))


@router.get(
    "/runs/{name}/images/{key}/{step}", response_class=Response, responses={200: {"content": {_PNG: {}}}}
)
def read_image(service: Service, name: RunName, key: str, step: int) -> Response:
    content = read_picture(service.store.folder(name), key, step)
    if content is None:
        raise Unknown(f"The run {name} has no picture {key!r:.120} of that step.")
    return Response(content, media_type=_PNG)


@router.get("/runs/{name}/logs")
def read_run_logs(service: Service, name: RunName) -> list[Log]:
    """The ends of its latest job's log, and of the latest logs in the run."""
    return service.store.logs(name)


@router.get("/runs/{name}/checkpoints")
def list_checkpoints(service: Service, name: RunName) -> list[Kept]:
    return service.store.details(name).checkpoints


@router.get(
    "/runs/{name}/checkpoints/{which}/weights/{weights}",
    response_class=StreamingResponse,
    responses={200: {"content": {_BYTES: {}}}},
)
def download_weights(service: Service, name: RunName, which: str, weights: str) -> Response:
    """A safetensors file. `which` is best, last or a step; `weights` is base, ema or an average's name."""
    run = service.store.run(name)
    try:
        checkpoint = run.checkpoint(which)
        checkpoint.weights_file(weights)  # raises if it has no such weights
    except InputError as error:
        raise Unknown(str(error)) from None
    size, chunks = weights_of(checkpoint, weights)
    file = quote(f"{name}-{checkpoint.step}-{weights}.safetensors", safe="")
    headers = {"content-length": str(size), "content-disposition": f"attachment; filename*=UTF-8''{file}"}
    return StreamingResponse(chunks, headers=headers, media_type=_BYTES)


@router.get("/jobs")
def list_jobs(service: Service, latest: Annotated[int | None, Query(ge=1)] = None) -> list[JobInfo]:
    """Oldest first. With `latest`, only so many, as last heard from the cluster: none if it is down."""
    return service.queue.known()[-latest:] if latest else service.queue.jobs()


@router.get("/jobs/{job}")
def read_job(service: Service, job: str) -> JobInfo:
    return service.queue.job(job)


@router.get("/jobs/{job}/logs")
def read_job_logs(service: Service, job: str) -> Log:
    return Log(name=f"job {job}", text=service.queue.logs(job))


@router.post("/jobs/{job}/stop", status_code=202)
def stop_job(service: Service, job: str) -> JobInfo:
    return service.queue.stop(job)
