"""What `raywake serve` lets in. None of it takes a cluster."""

import json

import pytest
import requests

from serving import TOKEN, serving

SECRET = "only-the-server-knows"
OWN_TASK = """
import typing, pydantic, raywake

class Mine(raywake.Task):
    class Config(pydantic.BaseModel):
        table: str = ""
        more: dict = {}
        backbone: typing.Literal["tiny"] | raywake.ModelName = "tiny"
        teachers: list[raywake.ModelName] = []

    build_model = dataset = loss = print

class Board(raywake.Sink):
    pass
"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    for name in ("store", "data", "data-private", "code"):
        (folder / name).mkdir()
    (folder / "data-private/secret.yaml").write_text(f"task: {{name: {SECRET}}}")
    (folder / "data/text.txt").write_text("text")
    (folder / "data/link").symlink_to(folder / "data-private")
    (folder / "code/allowed.py").write_text(OWN_TASK)
    (folder / "code/other.py").write_text(f"open({str(folder / 'imported')!r}, 'w')")
    return folder


@pytest.fixture(scope="module")
def service(place):
    options = "--data-root", place / "data", "--data-root", "s3://data/open", "--max-workers", 4
    options += "--code", place / "code", "--allow-task", "allowed:Mine", "--allow-model", "our-team/*"
    options += "--allow-sink", "mlflow", "--allow-sink", "allowed:Board"
    with serving(place / "store", *options, env={"HIDDEN": SECRET}) as running:
        yield running


def check(service, place, config, *overrides):
    body = json.dumps({"config": config, "overrides": overrides}).replace("HERE", str(place))
    return service.post("validate", json=json.loads(body))


@pytest.mark.parametrize(
    "given",
    [
        ["lm-tiny"],
        ["lm-tiny", "task.files=HERE/data/*.txt", "task.model=our-team/gpt", "run.dir=HERE/store/mine"],
        ["lm-tiny", "task.model=transformer"],
        ["digits", "task.model=convnet"],
        ["digits", "log.sinks=[mlflow,'allowed:Board']"],
        [
            "lebert-weibo",
            "task.train=HERE/data/text.txt",
            "task.model=bert",
            "task.val=null",
            "task.test=null",
        ],
        [{"task": {"name": "allowed:Mine", "backbone": "tiny", "teachers": ["our-team/a", "HERE/data/b"]}}],
        [{"task": {"name": "allowed:Mine", "backbone": "FacebookAI/roberta-base"}}],
        ["digits", "task.train=s3://data/open/x", "optim.name=torch.optim.RMSprop", "workers.count=[2,4]"],
        [
            "lebert-small",
            "task.train=HERE/data/text.txt",
            "task.model=bert",
            "init.weights=HERE/store/earlier",
        ],
        ["unimo-small", "task.data=HERE/data", "task.encoder=HERE/data/encoder", "checkpoint.name={step}-x"],
        ["extends: [digits]\neval: {every: &n 5}\nlog: {every: *n}\nworkers: {nccl: {NCCL_DEBUG: INFO}}"],
        [
            {
                "task": {"name": "allowed:Mine", "table": "HERE/data/t"},
                "workers": {"compile": {"mode": "default"}},
            }
        ],
    ],
)
def test_what_stays_in_bounds_is_valid_and_goes_to_the_store(service, place, given):
    response = check(service, place, *given)
    assert response.status_code == 200, response.text
    assert response.json()["config"]["run"]["dir"].rpartition("/")[0] == str(place / "store")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (["lm-tiny", "task.name=other:Task"], "task.name"),
        (["lm-tiny", "optim.name=other.Optimizer"], "optim.name"),
        (["lm-tiny", "optim.groups=[{match: '*', name: other.Optimizer}]"], "optim.groups.0.name"),
        (["lm-tiny", "optim.phases.a={match: '*', name: other.Optimizer}"], "optim.phases.a.name"),
        (["lm-tiny", "optim.name=torch.optim.other:Optimizer"], "optim.name"),
        (["lm-tiny", "workers.compile={backend: other}"], "workers.compile"),
        (["lm-tiny", "workers.nccl={NCCL_NET_PLUGIN: x}"], "NCCL_NET_PLUGIN"),
        (["lm-tiny", "workers.count=[2,5]"], "at most 4"),
        (["lm-tiny", "data.loader_workers=999"], "data.loader_workers"),
        (["lm-tiny", "data.cache_dir=HERE/data"], "data.cache_dir"),
        (["lm-tiny", "eval.splits=[../../x]"], "eval.splits"),
        (["lm-tiny", "task.column=${oc.env:HIDDEN}"], "interpolation"),
        (["lm-tiny", r'task.column="\x24{oc.env:HIDDEN}"'], "interpolation"),
        (['task: {name: "\\u0024{oc.env:HIDDEN}"}'], "line 1"),
        ([{"task": {"name": "language_model", "column": ["${oc.env:HIDDEN}"]}}], "task.column"),
        (["task: {name: !!python/object/apply:pathlib.Path [x]}"], "tags"),
        (["HERE/data-private/secret.yaml"], "not a ready config"),
        (["extends: [digits, HERE/data-private/secret.yaml]"], "not a ready config"),
        *(
            (["lm-tiny", f"run.dir={path}"], "run.dir")
            for path in ("HERE/data/x", "..", "/x", "HERE/store/a/b")
        ),
        *(
            (["lm-tiny", f"task.files=['{path}']"], "task.files")
            for path in (
                *(
                    f"HERE/data{end}"
                    for end in ("-private", "/../data-private", "/link/secret.yaml", "/l*/*", "*")
                ),
                *(f"s3://data/open{end}" for end in ("ed", "/../x", "/%2e%2e/x", "/x?endpoint_override=x")),
                "file://HERE/data-private",
                "other.py",
                "~",
            )
        ),
        (["lm-tiny", "init.weights=HERE/data-private/secret.yaml"], "init.weights"),
        (["lm-tiny", "init.checkpoint=other"], "init.checkpoint"),
        (["lm-tiny", "task.tokenizer=HERE/data-private"], "task.tokenizer"),
        (["lm-tiny", "task.model=strangers/gpt"], "task.model"),
        (["lm-tiny", "task.model=our-team/../../x"], "task.model"),
        (["lm-tiny", "task.tokenizer=strangers/gpt"], "task.tokenizer"),
        (["lm-tiny", "task.model=convnet"], "task.model"),
        (["digits", "task.model=transformer"], "task.model"),
        (["lm-tiny", "task.tokenizer=transformer"], "task.tokenizer"),
        (["unimo-small", "task.data=HERE/data", "task.encoder=convnet"], "task.encoder"),
        (["lm-tiny", "log.sinks=[mlflow,wandb]"], "log.sinks: wandb is not allowed"),
        (["lm-tiny", "log.sinks=other:Sink"], "Choose from: mlflow, allowed:Board"),
        (["digits", "task.model=strangers/vit"], "task.model"),
        (["lebert-small", "task.train=HERE/data/text.txt", "task.encoder=bert"], "task.encoder"),
        (["unimo-small", "task.data=HERE/data", "task.encoder=strangers/bert"], "task.encoder"),
        ([{"task": {"name": "allowed:Mine", "backbone": "strangers/vit"}}], "task.backbone"),
        ([{"task": {"name": "allowed:Mine", "backbone": "HERE/data-private"}}], "task.backbone"),
        ([{"task": {"name": "allowed:Mine", "teachers": ["our-team/a", "tiny"]}}], "task.teachers.1"),
        ([{"task": {"name": "allowed:Mine", "more": {"a": ["HERE/data-private"]}}}], "task.more.a"),
    ],
)
def test_no_config_reaches_other_code_files_or_variables(service, place, given, named):
    response = check(service, place, *given)
    assert (response.status_code, named in response.text, SECRET in response.text) == (403, True, False), (
        response.text
    )
    assert not (place / "imported").exists()


def test_the_models_that_are_allowed_are_the_ready_configs_and_the_operators(service, place):
    allowed = (
        "FacebookAI/roberta-base, HuggingFaceTB/SmolLM2-135M-Instruct, google-bert/bert-base-chinese, "
        "sentence-transformers/all-MiniLM-L6-v2, our-team/*."
    )
    assert f"one of: {allowed}" in check(service, place, "digits", "task.model=strangers/vit").text


def test_a_pattern_that_meets_a_link_is_told_so(service, place):
    assert (
        "matches a link that leads out of" in check(service, place, "lm-tiny", "task.files=HERE/data/*").text
    )


LAUGHS = "a0: &a0 [x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ([LAUGHS], "aliases"),
        (["lm-tiny", "task.x={" + LAUGHS.replace("\n", ",") + "}"], "aliases"),
        (["a: &a [*a]"], "aliases"),
        (["a: " + "[" * 50_000], "deeper than 16"),
        (["lm-tiny", "task" + ".a" * 500 + "=1"], "deeper than 16"),
        ([{"task": json.loads("[" * 200 + "]" * 200)}], "deeper than 16"),
        ([{"task": [0] * 3000}], "2,000 values"),
        (["lm-tiny", "task.column=\ud800"], "Unicode"),
        (["lm-tiny", "task.widht=8"], "Did you mean task.width"),
        (["task:\n\tname: x"], "line 2"),
        (["- a list"], "mapping"),
    ],
)
def test_an_invalid_or_outsized_config_is_refused_with_the_reason(service, place, given, named):
    response = check(service, place, *given)
    assert (response.status_code, named in response.text) == (422, True), response.text


def test_a_large_body_is_refused_with_or_without_its_length(service):
    for body in (b"x" * 200_000, (b"x" * 1000 for _ in range(200))):
        assert service.post("validate", data=body).status_code == 413


def test_every_route_needs_the_token_and_the_page_holds_no_data(service, place):
    paths = service.read("openapi.json")["paths"]
    assert len(paths) > 10
    for path, methods in paths.items():
        for method in methods:
            for headers in ({}, {"authorization": f"Bearer {TOKEN[:-1]}"}):
                assert requests.request(method, service.url + path, headers=headers).status_code == 401
    page = requests.get(service.url)
    assert (page.status_code, str(place) in page.text) == (200, False)


def test_without_a_token_only_loopback_and_its_own_pages_are_served(tmp_path, cli, monkeypatch):
    monkeypatch.delenv("RAYWAKE_TOKEN", raising=False)
    status, _, err = cli("serve", "--host", "0.0.0.0")
    assert (status, "RAYWAKE_TOKEN" in err) == (2, True)
    with serving(tmp_path, token=None) as service:
        given = {}, {"origin": service.url}, {"origin": "http://elsewhere.test"}, {"host": "elsewhere.test"}
        assert [service.get("runs", headers=item).status_code for item in given] == [200, 200, 403, 403]


def test_the_command_line_says_what_the_service_refuses(service, cli, monkeypatch):
    def submit(*arguments):
        status, _, err = cli("submit", "lm-tiny", "--address", service.url, *arguments)
        assert status == 2
        return err

    monkeypatch.delenv("RAYWAKE_TOKEN", raising=False)
    assert "needs a token. Set RAYWAKE_TOKEN" in submit()
    monkeypatch.setenv("RAYWAKE_TOKEN", TOKEN)
    assert "workers.count: a job here has at most 4" in submit("workers.count=5")
    assert "For a cluster, set 1 or more" in submit("workers.count=0")
    assert "takes no packages" in submit("--pip", "einops")
    assert "cannot use its cluster" in submit()
