"""What is checked, packed and concealed on the user's machine, before a cluster is asked to do anything."""

import http.client
import io
import json
import os
import socket
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata

import pytest

from harness import config_for, contents
from raywake import InputError
from raywake_service import Client
from raywake_service.config import redaction
from raywake_service.config.compose import load_config
from raywake_service.jobs import bundle, probe
from raywake_service.jobs.api import JobsApi
from raywake_service.jobs.cluster_env import ClusterEnv
from raywake_service.jobs.ray_jobs import RayJobs
from raywake_service.jobs.submission import Submission

SAME = ClusterEnv(
    "3.12.1",
    "/a venv/bin/python",
    probe.machine(),
    probe.digest(),
    {item.name: item.version for item in metadata.distributions()},
)


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(redaction, "_seen", set())
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)


def write(files):
    for name, text in files.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "w") as file:
            file.write(text)


def submission(*overrides, pip=(), env=None, secrets=None):
    return Submission.of(
        load_config("lm-tiny", ["run.dir=/shared/run", *overrides]), pip, env or {}, secrets or {}
    )


@contextmanager
def answering(body):
    """A web server that gives this to every request, and keeps their headers."""
    headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            headers.append(self.headers)
            self.send_response(404 if "/jobs/" in self.path else 200)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", headers
        server.shutdown()


@pytest.mark.parametrize("breaks", [False, True])
def test_an_upload_goes_in_blocks_that_each_have_the_time_limit(tmp_path, monkeypatch, breaks):
    (tmp_path / "large").write_bytes(data := os.urandom(2**22))
    bodies, writes, send = [], [], http.client.HTTPConnection.send

    def noting(connection, block):
        send(connection, block)
        writes.append((len(block), connection.sock.gettimeout()))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if "/packages/" in self.path else 200)
            self.end_headers()
            self.wfile.write(b'{"ray_version": "2.61.0"}')

        def do_PUT(self):
            if not breaks:
                bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.end_headers()

    monkeypatch.setattr(http.client.HTTPConnection, "send", noting)
    with HTTPServer(("127.0.0.1", 0), Handler) as server, ExitStack() as after:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        after.callback(server.shutdown)
        if breaks:
            after.enter_context(pytest.raises(InputError, match=r"The upload to .* broke off"))
        JobsApi(f"http://127.0.0.1:{server.server_port}", None).upload({"large": tmp_path / "large"})
    if not breaks:
        archive = zipfile.ZipFile(io.BytesIO(bodies[0]))
        assert list(map(archive.read, archive.namelist())) == [data]
        assert (max(writes)[0] <= 2**16, max(writes)[1]) == (True, 60)


def test_the_bundle_has_the_code_and_what_the_config_names_and_no_credentials():
    sent = [
        "code.py",
        "sub/.gitignore",
        "sub/kept.log",
        "data/a.txt",
        "data/deep/b.txt",
        ".gitignore",
        ".rayignore",
    ]
    left = ["a.log", "sub/b.log", "big/x", "data/c.bin", ".env", "sub/key.pem", ".git/HEAD", "env/pyvenv.cfg"]
    left += ["out/run.json", "out/logs/1"]
    write(
        dict.fromkeys(sent + left, "")
        | {".gitignore": "*.log\ndata/", "sub/.gitignore": "!kept.log", ".rayignore": "big"}
    )
    os.symlink("..", "sub/circle")
    assert sorted(submission("task.files=data/**/*.txt").files) == sorted(sent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run.dir=runs/here"], "run.dir: on a cluster, runs/here would be inside a temporary copy"),
        (["task.widht=3"], "Did you mean task.width?"),
        (["task.files=absent.txt"], "task.files.0: there is no file or folder"),
        (["task.files=../outside.txt"], "task.files: ../outside.txt is outside"),
        (["task.name=needy:Task"], "name it with --pip"),
        (["--pip", "not a package"], "--pip: not a package is not a requirement"),
        (["--pip", "needs.txt"], "--pip: needs.txt, line 3: x @ https://host/x.whl comes with a secret"),
        (["--secret", "NOT_SET_HERE"], "--secret: NOT_SET_HERE is not set here"),
        (["--env", "A B=1"], "'A B' is not the name of an environment variable"),
        (["--address", "ray://head:10001"], "is not the address of a Jobs API"),
        ([], "--address: no Ray dashboard answers at http://127.0.0.1:"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, message):
    write({"../outside.txt": "text", "needy.py": "import absent_package"})
    write({"needs.txt": "einops  # a comment\n\nx @ https://me:password@host/x.whl"})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        status, out, err = cli("submit", "lm-tiny", "run.dir=/shared/run", "--address", address, *arguments)
    assert (status, out, err.startswith("Error: ")) == (2, "", True)
    assert message in err


def test_what_only_the_cluster_has_is_left_for_it_to_check():
    write({"needy.py": "import absent_package"})
    assert submission("task.files=/only/on/the/nodes").files.keys() == {"needy.py"}
    assert submission("task.name=needy:Task", pip=["absent-package"]).pip == ["absent-package"]


def test_too_much_to_send_names_the_largest(monkeypatch):
    monkeypatch.setattr(bundle, "MOST_BYTES", 10**6)
    write({"data/x": "x" * 3 * 10**6, "code.py": ""})
    with pytest.raises(InputError, match=r"The largest: data \(3 MB\).*\.rayignore"):
        submission()


def test_raywake_and_its_requirements_go_only_to_a_cluster_that_lacks_them(tmp_path):
    def arguments(there):
        def upload(files):
            bundle.pack(files, archive := tmp_path / "files.zip")
            return zipfile.ZipFile(archive).namelist()

        return submission().arguments("train", there, upload)

    same = arguments(SAME)
    assert same["entrypoint"].startswith("exec '/a venv/bin/python' ")
    assert (same["runtime_env"]["py_modules"], same["runtime_env"].get("pip")) == (
        [[".raywake-job.json"]],
        None,
    )
    packages = {name: version for name, version in SAME.packages.items() if name != "xxhash"} | {
        "omegaconf": "2.0"
    }
    other = arguments(replace(SAME, digest="other", machine="linux riscv64", packages=packages))[
        "runtime_env"
    ]
    assert other["pip"] == ["omegaconf<3,>=2.4", "xxhash>=3.5", f"torch=={metadata.version('torch')}"]
    sent, _ = other["py_modules"]
    assert {"raywake/task.py", "raywake_service/configs/digits.yaml"} <= set(sent)
    assert not [name for name in sent if name.endswith((".so", ".pyc"))]


def with_torch(version):
    others = {name: item for name, item in SAME.packages.items() if name != "torch"}
    return replace(SAME, packages=others | ({"torch": version} if version else {}))


@pytest.mark.parametrize("version", ["2.9.0a0+145a3a7bda.nv25.10", "2.9.1+cu128", "2.16.0"])
def test_an_images_torch_is_kept_unless_the_user_names_another(version):
    there = with_torch(version)
    there.check_torch([])
    assert there.for_pip([]) == []
    assert there.for_pip(["--no-index", "torchvision"]) == ["--no-index", "torchvision", f"torch=={version}"]
    assert there.for_pip(["Torch>=2.12"]) == ["Torch>=2.12"]


@pytest.mark.parametrize(("version", "has"), [("2.8.0", "torch 2.8.0"), (None, "no torch")])
def test_a_torch_that_is_old_or_missing_is_installed_only_on_request(version, has):
    there = with_torch(version)
    with pytest.raises(
        InputError, match=rf"has {has}, and Raywake needs torch<3,>=2\.9\. .*--pip torch==2\."
    ):
        there.check_torch(["torchmetrics"])
    there.check_torch(["torch==2.9.1"])
    assert there.for_pip(["torch==2.9.1"]) == ["torch==2.9.1"]


@pytest.mark.parametrize(
    ("version", "warns"), [("2.59.0", False), ("2.61.3", False), ("2.62.0", True), ("3.0.0.dev0", True)]
)
def test_a_newer_ray_gets_a_warning_and_its_job(monkeypatch, capsys, version, warns):
    monkeypatch.setattr(RayJobs, "_report", lambda *_: vars(SAME))
    monkeypatch.setattr(JobsApi, "upload", lambda *_: "uri")
    with answering(json.dumps({"ray_version": version})) as (url, _):
        assert next(RayJobs(url, None).examine(submission())).ok
    assert (f"Warning: Raywake has not been tested with Ray {version}." in capsys.readouterr().err) == warns


def test_the_digest_follows_the_kernels_source_and_not_its_build(monkeypatch):
    monkeypatch.setattr(probe, "PACKAGES", ["sample"])
    write({"sample/__init__.py": "", "sample/cpu.c": "one", "sample/_native.so": "by gcc"})
    monkeypatch.syspath_prepend(os.getcwd())
    before = probe.digest()
    write({"sample/_native.so": "by clang"})
    assert probe.digest() == before
    write({"sample/cpu.c": "another"})
    assert probe.digest() != before


def test_other_versions_and_other_servers_are_named(cli, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "for-another-cluster")
    monkeypatch.setenv("RAY_ADDRESS", "auto")  # Ray's own client would prefer this to the argument
    with answering('{"ray_version": "2.40.0"}') as (url, headers):
        status, _, err = cli("submit", "lm-tiny", "run.dir=/shared/run", "--address", url)
        assert (status, "The cluster runs Ray 2.40.0, and Raywake needs ray>=2.59" in err) == (2, True)
        status, out, _ = cli("doctor", "--address", url)
        assert (status, out.splitlines()[-1].split()[:7]) == (
            1,
            ["FAILED", "cluster", "The", "cluster", "runs", "Ray", "2.40.0,"],
        )
    assert not any("authorization" in item for item in headers)
    with answering("<html>") as (url, _), pytest.raises(InputError, match="answers, but is not Ray's"):
        Client(url)
    with pytest.raises(InputError, match=r"runs Python 3\.10\.4, and Raywake needs >=3\.11"):
        replace(SAME, python="3.10.4").check_python()


def test_doctor_checks_this_machine(cli, tmp_path):
    status, out, _ = cli("doctor", "lm-tiny", f"run.dir={tmp_path}/new/run")
    assert (status, "FAILED" in out, "ok      kernel     on CPUs, " in out) == (0, False, True)
    (tmp_path / "file").touch()
    status, out, _ = cli(
        "doctor", "lm-tiny", f"run.dir={tmp_path}/file/run", "workers={gpu: true, count: 99}"
    )
    assert (status, [line.split()[1] for line in out.splitlines() if "FAILED" in line]) == (
        1,
        ["storage", "resources"],
    )
    assert sorted(os.listdir(tmp_path)) == ["file", "project"]


def test_secret_variables_stay_out_of_what_ray_records():
    env = {"MODE": "fast", "HF_TOKEN": "hf_0123456789", "DATABASE": "db://me:password@host"}
    arguments = submission(env=env, secrets={"PIN": "open sesame"}).arguments(
        "train", SAME, lambda files: "uri"
    )
    recorded = json.dumps(arguments)
    assert [text for text in ("fast", "hf_0123", "me:password", "sesame") if text in recorded] == ["fast"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Cannot open s3://name:pass/word@bucket/run.", "Cannot open s3://bucket/run."),
        ("https://host/a?X-Amz-Signature=abc&x=1", "https://host/a?X-Amz-Signature=<secret>&x=1"),
        ("http://host:8080/me@home, git@host:path", "http://host:8080/me@home, git@host:path"),
        ("Bearer 0123456789 in parallelism", "Bearer <secret:MY_API_KEY> in parallelism"),
    ],
)
def test_conceal(monkeypatch, text, shown):
    monkeypatch.setenv("MY_API_KEY", "0123456789")
    monkeypatch.setenv("TOKENIZERS_SETTING", "parallelism")
    assert redaction.redact(text) == shown


@pytest.mark.ray
def test_a_run_stores_no_secret_and_resumes_and_evaluates_with_a_renewed_one(
    cluster, cli, tmp_path, monkeypatch
):
    write(
        {
            "keyed.py": "import tasks\nclass Keyed(tasks.Regression):\n"
            "    class Config(tasks.Regression.Config):\n"
            "        url: str\n        password: str\n        pad_token: str\n"
            "    def setup(self):\n        assert self.config.url.endswith('-value')\n",
            "job.yaml": json.dumps(config_for("run", "keyed:Keyed")),
        }
    )
    keys = "task.url=https://host/${oc.env:SITE_TOKEN}", "task.pad_token=<|padding|>", "workers.count=1"
    for steps, value in {3: "first", 6: "second"}.items():
        monkeypatch.setenv("SITE_TOKEN", f"{value}-value")
        status, _, err = cli("train", "job.yaml", *keys, f"task.password={value}", f"train.max_steps={steps}")
        assert status == 0, err
    assert cli("export", "run", "-o", "export")[0] == 0
    stored = b"".join(text for name, text in contents(".").items() if name.endswith((".json", ".log")))
    assert [text for text in (b"-value", b'"second"', b"<|padding|>") if text in stored] == [b"<|padding|>"]
    status, _, err = cli("eval", "export")
    assert (status, "task.password is a secret, which was not stored" in err) == (0, True)
