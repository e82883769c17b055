"""A diffusers U-Net that draws rings, sampled from its EMA. From this folder: raywake train unet.yaml"""

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, UNet2DModel
from diffusion import SIZE, Diffusion

import raywake

TIMES = 1000


def noise_schedule() -> DDIMScheduler:
    return DDIMScheduler(
        TIMES, beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", timestep_spacing="trailing"
    )


class UNet(raywake.Task):
    def setup(self) -> None:
        self.schedule = noise_schedule()

    def build_model(self) -> UNet2DModel:
        return UNet2DModel(
            sample_size=SIZE,
            in_channels=1,
            out_channels=1,
            block_out_channels=(16, 32),
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
        )

    def dataset(self, split: str) -> torch.Tensor | None:
        rings = Diffusion().dataset(split)
        return None if rings is None else rings.view(-1, 1, SIZE, SIZE)

    def loss(self, model: UNet2DModel, batch: torch.Tensor) -> torch.Tensor:
        noise, time = torch.randn_like(batch), torch.randint(TIMES, (len(batch),), device=batch.device)
        guess = model(self.schedule.add_noise(batch, noise, time), time).sample
        return F.mse_loss(guess, self.schedule.get_velocity(batch, noise, time))

    def after_validation(self, model: UNet2DModel, scores: dict) -> None:
        """Logs a row of the EMA's samples, from the same noise each time."""
        average, sampler = self.context.average(), noise_schedule()
        x = torch.randn(8, 1, SIZE, SIZE, generator=torch.Generator().manual_seed(0)).to(self.context.device)
        sampler.set_timesteps(20)
        for time in sampler.timesteps:
            x = sampler.step(average(x, time).sample, time, x).prev_sample
        self.context.log_image("ema_samples", torch.cat(list(x), dim=2) / 2 + 0.5)
