"""What diffusers' `from_pretrained` makes of an exported folder."""

import pytest
import torch
from pydantic import BaseModel

import raywake
from harness import train, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
NOISE = torch.linspace(-1, 1, 32).view(2, 1, 4, 4)


def unet(kind="plain"):
    from diffusers import UNet2DModel

    torch.manual_seed(1)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = UNet2DModel(4, 1, 1, **blocks, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2)
    if kind == "plain":
        return model
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["to_v", "conv1"])
    return (
        peft.get_peft_model(model, lora) if kind == "wrapped" else peft.inject_adapter_in_model(lora, model)
    )


class Denoising(raywake.Task):
    class Config(BaseModel):
        kind: str

    def build_model(self):
        return unet(self.config.kind)

    def dataset(self, split):
        return torch.randn(8, 1, 4, 4) if split == "train" else None

    def loss(self, model, batch):
        return (model(batch, 3).sample - batch).square().mean()


def assert_same_outputs(model, reference):
    torch.testing.assert_close(
        model.eval()(NOISE, 3).sample, reference(NOISE, 3).sample, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "workers", "setting"),
    [
        ("plain", 2, "workers.strategy=fsdp"),
        ("wrapped", 1, "train.channels_last=true"),
        ("injected", 1, "train.channels_last=false"),
    ],
)
def test_from_pretrained_gives_the_trained_outputs(cli, tmp_path, kind, workers, setting):
    settings = f"task.kind={kind}", "train.max_steps=2", "optim.lr=0.05", "log.tensorboard=false", setting
    run = train(tmp_path / "run", "test_diffusers_exports:Denoising", *settings, workers=workers)
    for name in ("ema", "base"):
        (reference := unet(kind).eval()).load_state_dict(weights(run, name))
        assert (reference(NOISE, 3).sample - unet()(NOISE, 3).sample).abs().max() > 0.005
        status, _, err = cli("export", run.path, "-o", tmp_path / "out", "--weights", name)
        assert (status, "Warning:" in err) == (0, False)
        assert_same_outputs(type(unet()).from_pretrained(tmp_path / "out"), reference)
    if kind == "wrapped":
        import peft

        assert_same_outputs(peft.PeftModel.from_pretrained(unet(), tmp_path / "out"), reference)


def test_an_adapter_from_add_adapter_is_merged_and_also_stored(tmp_path):
    import peft
    from diffusers import UNet2DConditionModel

    def base():
        torch.manual_seed(1)
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "cross_attention_dim": 4}
        return UNet2DConditionModel(4, 1, 1, **blocks, **sizes, attention_head_dim=2).eval()

    inputs = NOISE, 3, torch.ones(2, 1, 4)
    (model := base()).add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    expected = model(*inputs).sample
    raywake.Task().save_model(model, tmp_path)
    (again := base()).load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    for loaded in (UNet2DConditionModel.from_pretrained(tmp_path), again):
        torch.testing.assert_close(loaded(*inputs).sample, expected, rtol=1e-4, atol=1e-4)
