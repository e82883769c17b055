"""The service on an S3 store, with a run whose checkpoints are sharded."""

import io

import torch
from PIL import Image
from safetensors.torch import load

from harness import column, train, weights
from page_tasks import ODD_TITLE, TITLE
from raywake.storage.path import StoragePath
from serving import serving
from tasks import mlp

TASK = "page_tasks:Painter"


def test_a_nested_sharded_run_is_served_through_damage_and_an_outage(s3, tmp_path):
    run = train(s3.at("store/group/sharded"), TASK, "workers.strategy=fsdp", workers=2)
    whole = train(tmp_path / "whole", TASK)
    store = StoragePath.at(s3.at("store"))
    (store / "top").upload_tree(tmp_path / "whole")
    store.write("data/rows.csv", b"x")
    inside = {"folder": "group"}

    with serving(s3.at("store")) as service:

        def download(kind):
            return service.get(f"runs/sharded/checkpoints/last/weights/{kind}", params=inside)

        assert service.read("runs")["total"] == 1
        while not (page := service.read("runs", nested=True, sort="-step"))["complete"]:
            pass
        assert [(item["name"], item["step"]) for item in page["runs"]] == [("group/sharded", 6), ("top", 6)]
        loss = service.read("runs/sharded/metrics", **inside)["series"]["train/loss"]
        assert dict(zip(loss["steps"], loss["values"], strict=True)) == column(run, "train/loss")
        pictures = {item["name"]: item for item in service.read("runs/sharded/images", **inside)}
        assert pictures.keys() == {TITLE, ODD_TITLE}
        sent = service.get(f"runs/sharded/images/{pictures[ODD_TITLE]['key']}/3", params=inside)
        assert Image.open(io.BytesIO(sent.content)).size == (3, 4)

        last = run.checkpoint("last")
        assert last.ranks
        for kind in ("base", "ema"):
            mlp().load_state_dict(joined := load(download(kind).content), strict=True)
            torch.testing.assert_close(joined, weights(whole, kind))

        shard = last.stored_as("model-EMA.safetensors")[1]
        content = last.folder.read(shard)
        last.folder.write(shard, content[:-1], bytes([content[-1] ^ 1]))
        refused = download("ema")
        assert (refused.status_code, shard in refused.text) == (422, True)
        last.folder.delete(shard)
        (warning,) = service.read("runs/sharded", **inside)["warnings"]
        assert ("EMA" in warning, download("ema").status_code, download("base").ok) == (True, 422, True)

        s3.fails = lambda method, path: True
        assert [service.get(route).status_code for route in ("runs", "runs/top")] == [502, 502]
