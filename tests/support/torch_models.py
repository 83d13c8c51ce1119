"""Networks in PyTorch, and their export."""

import io
import warnings

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class UNet(nn.Module):
    def __init__(self, rank):
        super().__init__()
        conv, up, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "InstanceNorm"))
        self.first = nn.Sequential(conv(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.second = nn.Sequential(
            getattr(nn, f"MaxPool{rank}d")(2), conv(16, 32, 3, padding=1), norm(32, affine=True), nn.LeakyReLU()
        )
        self.up, self.last, self.mode = (
            up(32, 16, 2, 2),
            conv(64, 2, 3, padding=1, padding_mode="reflect"),
            ["bi", "tri"][rank - 2],
        )

    def forward(self, x):
        x = self.first(x)
        low = self.second(x)
        return self.last(torch.cat([x, self.up(low), F.interpolate(low, x.shape[2:], mode=f"{self.mode}linear")], 1))


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()

        def layer(a, b, taps, activation, **more):
            return nn.Sequential(
                nn.Conv2d(a, b, taps, padding=taps // 2, bias=False, **more), nn.BatchNorm2d(b), activation()
            )

        self.stem, self.narrow = layer(3, 16, 3, nn.Hardswish, stride=2), layer(48, 16, 1, nn.Identity)
        self.wide = nn.Sequential(layer(16, 48, 1, nn.ReLU6), layer(48, 48, 5, nn.Hardswish, groups=48))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(48, 48, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 10))

    def forward(self, x):
        wide = self.wide(x := self.stem(x))
        return self.head(x + self.narrow(wide * self.gate(wide)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.lstm, self.gru, self.head = nn.LSTM(32, 12, 2, bidirectional=True), nn.GRU(24, 9), nn.Linear(9, 5)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.maps(x).flatten(1, 2).permute(2, 0, 1))[0])[0]).log_softmax(2)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.head = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.mix(self.norm(x)).view(*x.shape[:2], 3, 4, 8).permute(2, 0, 3, 1, 4)
        return x + F.gelu(self.head(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)))


class VisionTransformer(nn.Module):
    """It is spelt as the transformers package spells it, which ONNX Runtime's optimiser looks for."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 64, 8, 8), nn.Linear(64, 10)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 64)), nn.Parameter(torch.randn(1, 17, 64))
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(5))
        sizes = [(64, 64)] * 4 + [(64, 128), (128, 64)]
        self.blocks = nn.ModuleList(nn.ModuleList(nn.Linear(*each) for each in sizes) for _ in range(2))

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        for i, (*projections, mix, up, down) in enumerate(self.blocks):
            normed = self.norms[2 * i](x)
            q, k, v = (y.view(*y.shape[:-1], 4, 16).permute(0, 2, 1, 3) for y in (f(normed) for f in projections))
            y = ((q @ k.transpose(-1, -2) / 4).softmax(-1) @ v).permute(0, 2, 1, 3).contiguous()
            x = mix(y.view(*y.shape[:-2], 64)) + x
            x = down(F.gelu(up(self.norms[2 * i + 1](x)))) + x
        return self.head(self.norms[4](x)[:, 0])


# With two shapes of the input.
NETWORKS = {
    "unet_2d": (lambda: UNet(2), (1, 3, 16, 20), (2, 3, 12, 8)),
    "unet_3d": (lambda: UNet(3), (1, 3, 4, 8, 6), (2, 3, 6, 4, 8)),
    "mobilenet": (MobileNet, (1, 3, 20, 20), (3, 3, 17, 25)),
    "reader": (Reader, (1, 3, 8, 20), (1, 3, 8, 31)),
    "transformer": (Transformer, (1, 12, 32), (2, 20, 32)),
    "vit": (VisionTransformer, (1, 3, 32, 32), (2, 3, 32, 32)),
}


def exported(name, opset):
    """The module, and its file. The weights keep their names."""
    torch.manual_seed(0)
    make, first, second = NETWORKS[name]
    module, file = make().eval(), io.BytesIO()
    with torch.no_grad():
        for each in module.parameters():
            each += 0.05 * torch.randn_like(each)
    axes = {"x": {axis: f"size{axis}" for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b}}
    with warnings.catch_warnings(action="ignore"):
        settings = {"opset_version": opset, "dynamic_axes": axes, "do_constant_folding": False, "dynamo": False}
        torch.onnx.export(module, (torch.ones(first),), file, input_names=["x"], **settings)
    return module, file.getvalue()
