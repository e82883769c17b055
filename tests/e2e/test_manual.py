"""Follows the manual's commands, each page in a directory of its own, with trainings cut to a few steps.

Stand-ins are put in: a folder for the bucket, tiny models for the named ones, and this cluster's address.
RAYWAKE_BIN names the `bin` of another install, such as a wheel's.
"""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from chat_files import random_chats, tiny_chat_model, write_jsonl
from encoders import HAN, tiny_backbone, tiny_encoder
from harness import REPOSITORY, blocks
from many_nodes import ManyNodes
from ports import reserved_port
from raywake.streaming import ShardWriter
from shards import picture
from tagging_files import make_files

pytestmark = pytest.mark.ray
BIN = os.environ.get("RAYWAKE_BIN") or Path(sys.executable).parent
NOT_RUN = re.compile(
    r"(make|source|benchmarks/\S+) |export RAY_(AUTH_TOKEN|API)"
)  # CI, or this test, does that
SHORT = "train.max_steps={} workers.count=1 eval.limit_batches=2"


def shortened(line, more):
    """A training that goes on from another gets a step more, and one that only evaluates stays so."""
    line = re.sub(r"\s+# .*| workers.gpu=true| \[[^]]*\]", "", line)
    if not re.search(r"raywake (train|submit|doctor) [^&]*$", line):
        return line
    steps = 0 if "max_steps=0" in line else 3 if "init.checkpoint" in line else 2
    return f"{line} {SHORT.format(steps)} {more}"


def follow(page, folder, before="", after="", more="", stand_ins=None, env=None):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if not NOT_RUN.match(line)]
    script = "\n".join(shortened(line, more) for line in [*before.splitlines(), *lines, *after.splitlines()])
    script = re.sub(
        r"(?m)(raywake serve .* &)$",
        r"\1\nuntil curl -so /dev/null 127.0.0.1:8266; do kill -0 $!; sleep 1; done",
        script,
    )
    for real, stand_in in ({"s3://bucket": f"{folder}/bucket"} | (stand_ins or {})).items():
        script = script.replace(real, str(stand_in))
    variables = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {})
    with (log := folder / ".log").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-exc", script],
            cwd=folder,
            env=variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, log.read_text()[-3000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
    return log.read_text()


@pytest.fixture
def home(tmp_path):
    """What the pages take a reader to have."""
    (tmp_path / "my_module.py").write_text(blocks("README.md", "python")[0])
    (tmp_path / "job.yaml").write_text('task: {name: "my_module:MyTask"}')
    for folder in ("photos", "new-photos", "pictures"):
        for number, colour in enumerate(["red", "blue"] * 6):
            (tmp_path / folder / colour).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / colour / f"{number}.png").write_bytes(picture(colour, (16, 16)))
    for name in ("README.md", "notes/a.txt", "prompts.txt", "queries.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text((REPOSITORY / "README.md").read_text() if name[0] in "Rn" else "red\n")
    return tmp_path


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ManyNodes(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add()
        cluster.env = {"RAY_AUTH_TOKEN": cluster.token, "RAY_API_SERVER_ADDRESS": cluster.url}
        yield cluster


def test_every_page_with_commands_is_followed():
    """Those of deploying.md need Docker or Kubernetes, and that of benchmarks.md is a benchmark."""
    pages = {path.name for path in REPOSITORY.glob("docs/*.md") if blocks(path, "sh")}
    assert pages - {*re.findall(r'"docs/(\w+\.md)"', Path(__file__).read_text())} == {
        "deploying.md",
        "benchmarks.md",
    }


def test_checkpoints_and_the_python_call(home):
    torch.save(torch.nn.Linear(8, 1).state_dict(), home / "model.pt")
    call = blocks("docs/runs.md", "python")[0].replace(
        '["train.max_steps=100"]', f"{SHORT.format(2)!r}.split()"
    )
    (home / "call.py").write_text(call)
    log = follow("docs/checkpoints.md", home, "raywake train job.yaml run.dir=runs/a", "python call.py")
    assert re.findall(r"runs/(.): finished at step (.)", log) == [
        ("a", "2"),
        ("b", "3"),
        ("c", "2"),
        ("d", "0"),
    ]


def test_ema(home):
    assert "The best by loss is" in follow("docs/ema.md", home)


def test_shards(home):
    (home / "docs").mkdir()
    (home / "docs/a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "a"}).encode()))
    pq.write_table(pa.table({"input_ids": [[1, 2]], "url": ["x"]}), home / "tokens.parquet")
    assert "ndarray:uint16" in follow("docs/files.md", home)


def test_recipes(home):
    with ShardWriter(home / "bucket/tokens", {"tokens": "ndarray:int32"}) as writer:
        for number in range(20):
            writer.write({"tokens": torch.arange(number, number + 9).numpy()})
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(home / "gpt")
    stand_ins = {
        "distilbert/distilgpt2": home / "gpt",
        "microsoft/resnet-50": tiny_backbone(home / "net", "resnet"),
    }
    follow("docs/recipes.md", home, stand_ins=stand_ins)
    assert [len((home / name).read_text().splitlines()) for name in ("continued.jsonl", "labels.jsonl")] == [
        1,
        12,
    ]


def test_finetuning(home):
    write_jsonl(home / "chats.jsonl", random_chats(100))
    (home / "questions.txt").write_text("red\n")
    model = tiny_chat_model(home / "model")
    call = blocks("docs/finetuning.md", "python")[0]
    (home / "call.py").write_text(call.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    follow("docs/finetuning.md", home, after="python call.py", more=f"task.model={model}")
    assert json.loads((home / "answers.jsonl").read_text())["prompt"] == "red"


def test_tagging(home):
    encoder = make_files(home)["encoder"]
    (home / "news.txt").write_text(HAN[:9], "utf-8")
    stand_ins = {"dev.conll": "val.conll", "test.conll": "val.conll"}
    follow("docs/tagging.md", home, more=f"task.encoder={encoder}", stand_ins=stand_ins)
    assert len(json.loads((home / "tagged.jsonl").read_text("utf-8"))["label"]) == 9


def test_retrieval(home):
    (home / "pairs").mkdir()
    names = [f"{path.parent.name}/{path.name}\t{path.parent.name}\n" for path in home.glob("pictures/*/*")]
    (home / "pairs/captions.tsv").write_text("".join(names))
    stand_ins = {"microsoft/resnet-50": tiny_backbone(home / "net", "resnet")}
    follow(
        "docs/retrieval.md", home, more=f"task.encoder={tiny_encoder(home / 'encoder')}", stand_ins=stand_ins
    )
    assert len(json.loads((home / "images.jsonl").read_text())["images"]) == 10


# These come last, so that their cluster does not idle beside the others.
def test_readme(home, nodes):
    log = follow("README.md", home, stand_ins={"http://HEAD:8265": nodes.url}, env=nodes.env)
    assert log.count(": finished at step 2") == 5


def test_clusters(home, nodes):
    call = blocks("docs/clusters.md", "python")[0].replace(', pip=["einops"]', "")  # tests download nothing
    call = call.replace('"run.dir=s3://bucket/run"', f'"run.dir={home}/called", *{SHORT.format(2).split()}')
    (home / "call.py").write_text("token = 'a-token'\n" + call.replace("http://127.0.0.1:8265", nodes.url))
    log = follow("docs/clusters.md", home, after="python call.py", env=nodes.env)
    assert "bucket/run: finished at step 2" in log
    assert log.endswith("\n0 2\n")


def test_sweeps(home, nodes):
    for name in ("cnn.py", "cnn.yaml", "signals.py"):
        shutil.copy(REPOSITORY / "examples" / name, home)
    short = "train.max_steps=2 --concurrent 1"
    stand_ins = {"--trials 16": f"--trials 1 {short}", "http://127.0.0.1:8265": f"{nodes.url} {short}"}
    log = follow("docs/sweeps.md", home, stand_ins=stand_ins, env=nodes.env)
    assert re.findall(r"The best run, .*\n  (.*)/trial-00", log) == [
        "runs/cnn-sweep",
        f"{home}/bucket/sweeps/cnn",
    ]


def test_service(home, nodes):
    stand_ins = {"http://127.0.0.1:8265": f"{nodes.url} --port 8266", "8266": reserved_port()}
    assert '"status":"finished"' in follow("docs/service.md", home, stand_ins=stand_ins, env=nodes.env)
