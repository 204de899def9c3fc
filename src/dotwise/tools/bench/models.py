"""The programs of `dotwise bench --models`. None knows of dotwise. Weights and inputs are random.

Each builder takes `small`, which asks for sizes that a CPU runs in seconds. A `Program` is a module, its
inputs, and how a step runs. Its last number cuts the batch into parts, so that float64 fits in memory.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotwise.tools.bench import layers, networks, varying
from dotwise.tools.bench.program import Model, Program, classifier_training


def _gpt2(layers: int, width: int, small: bool) -> Any:
    """Build a GPT-2 with these sizes."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {
        "n_layer": 2,
        "n_embd": 128,
        "n_head": 2,
        "vocab_size": 512,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    sizes = sizes if small else {"n_layer": layers, "n_embd": width, "n_head": width // 64}
    return GPT2LMHeadModel(GPT2Config(**sizes))


def _gpt2_training(small: bool) -> Program:
    return _language_training(_gpt2(24, 1024, small), (2, 64) if small else (8, 1024))


def _language_training(model: Any, shape: tuple[int, int]) -> Program:
    """Build the training of a language model on random tokens of that shape."""
    tokens = torch.randint(model.config.vocab_size, shape)

    def loss(logits: Tensor, tokens: Tensor) -> Tensor:
        # Transformers' own is the same, but rounds float64 logits to float32.
        labels = functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return Program(
        model,
        (tokens,),
        forward=lambda m, x: m(x, use_cache=False).logits,
        mode="train",
        loss=loss,
        parts=len(tokens),
    )


def _gpt2_decoding(small: bool) -> Program:
    """Build GPT-2's decoding of 32 tokens, one at a time, with a cache of keys and values."""
    model = _gpt2(12, 768, small)

    def decode(model: Any, tokens: Tensor) -> Tensor:
        from transformers import DynamicCache

        cache, logits = DynamicCache(), []
        for token in tokens.split(1, dim=1):
            logits.append(model(token, cache, use_cache=True).logits)
        return torch.cat(logits, 1)

    return Program(model, (torch.randint(model.config.vocab_size, (1, 4 if small else 32)),), decode)


def _llama(small: bool) -> Program:
    """Build layers of Llama 3.2 1B. PyTorch's unfused attention keeps 4 GB of weights for each."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, heads = (128, 4) if small else (2048, 32)
    config = LlamaConfig(
        vocab_size=512 if small else 32000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=1 if small else 4,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=4096,
    )
    return _language_training(LlamaForCausalLM(config), (2, 64 if small else 4096))


def _experts(small: bool) -> Program:
    """Build a mixture of experts in the style of Qwen3, whose experts Transformers runs by `_grouped_mm`."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    width = 128 if small else 1024
    config = Qwen3MoeConfig(
        vocab_size=512 if small else 32000,
        hidden_size=width,
        moe_intermediate_size=width // 2,
        num_experts=4 if small else 32,
        num_experts_per_tok=2 if small else 4,
        num_hidden_layers=1 if small else 4,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 64,
        head_dim=64,
    )
    program = _language_training(Qwen3MoeForCausalLM(config), (2, 64) if small else (8, 1024))
    return replace(program, for_float64=lambda model: model.set_experts_implementation("eager"))


class UpcastHead(nn.Linear):
    """An output head that multiplies in float32, as reinforcement learning's log-probabilities need."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return functional.linear(x.to(dtype), self.weight.to(dtype))


def _upcast_head(small: bool) -> Program:
    model = _gpt2(12, 768, small)
    model.lm_head = UpcastHead(model.config.n_embd, 512 if small else 65536, bias=False)
    return _language_training(model.bfloat16(), (2, 64) if small else (16, 1024))


def _vit(small: bool) -> Program:
    """Build a training step of ViT-B/16 on 128 images."""
    import timm

    model = timm.create_model("vit_base_patch16_224", **({"depth": 1} if small else {}))
    count = 2 if small else 128
    inputs = torch.randn(count, 3, 224, 224), torch.randint(1000, (count,))
    return classifier_training(model, inputs, parts=1 if small else 4)


class TriangleMultiplication(nn.Module):
    """A triangle multiplication as in AlphaFold, whose `equation` picks outgoing or incoming edges."""

    def __init__(self, channels: int, equation: str) -> None:
        super().__init__()
        self.equation, self.norm_in, self.norm_out = equation, nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.edges, self.edge_gates = (nn.Linear(channels, 2 * channels, bias=False) for _ in range(2))
        self.out, self.out_gate = (nn.Linear(channels, channels, bias=False) for _ in range(2))

    def forward(self, pairs: Tensor) -> Tensor:
        pairs = self.norm_in(pairs)
        left, right = (self.edges(pairs) * self.edge_gates(pairs).sigmoid()).chunk(2, -1)
        triangles = torch.einsum(self.equation, left, right)
        return self.out(self.norm_out(triangles)) * self.out_gate(pairs).sigmoid()


class PairBlock(nn.Module):
    """The outgoing and the incoming triangle multiplication, and a SwiGLU transition, each as a residual."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.outgoing = TriangleMultiplication(channels, "bikc,bjkc->bijc")
        self.incoming = TriangleMultiplication(channels, "bkic,bkjc->bijc")
        self.norm, self.down = nn.LayerNorm(channels), nn.Linear(4 * channels, channels, bias=False)
        self.up, self.gate = (nn.Linear(channels, 4 * channels, bias=False) for _ in range(2))

    def forward(self, pairs: Tensor) -> Tensor:
        pairs = pairs + self.outgoing(pairs)
        pairs = pairs + self.incoming(pairs)
        normal = self.norm(pairs)
        return pairs + self.down(functional.silu(self.gate(normal)) * self.up(normal))


def _pairformer(mode: Literal["infer", "train"], small: bool) -> Program:
    """Build a step of one block of pair updates, as in protein models, on 384 tokens."""
    tokens, channels = (16, 64) if small else (384, 128)
    pairs, target = torch.randn(2, 1, tokens, tokens, channels).unbind()
    return Program(
        PairBlock(channels),
        (pairs, target),
        forward=lambda m, x, _: m(x),
        mode=mode,
        loss=lambda y, _, t: functional.mse_loss(y, t),
    )


def _newton_schulz(small: bool) -> Program:
    """Build the orthogonalisation of a 4096x4096 matrix by products alone."""

    def orthogonalise(_: nn.Module, x: Tensor) -> Tensor:
        """Run five Newton-Schulz steps, with the coefficients of the Muon optimiser."""
        x = x / x.norm()
        for _step in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x

    size = 128 if small else 4096
    return Program(nn.Identity(), (torch.randn(size, size),), orthogonalise)


def _cdist(small: bool) -> Program:
    queries, points = (torch.randn(count // (256 if small else 1), 768) for count in (16384, 65536))
    return Program(nn.Identity(), (queries, points), forward=lambda _, x, y: torch.cdist(x, y))


class GaussianProcess(nn.Module):
    """A Gaussian process with a squared-exponential kernel, which has a length scale for each input."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.log_lengths, self.log_scale = nn.Parameter(torch.zeros(inputs)), nn.Parameter(torch.zeros(()))
        self.log_noise = nn.Parameter(torch.tensor(-3.0))

    def forward(self, points: Tensor, values: Tensor) -> Tensor:
        """Return each point's share of the negative log marginal likelihood, but for a constant."""
        points = points / self.log_lengths.exp()
        halves = points.square().sum(1, keepdim=True) / 2
        kernel = torch.addmm(self.log_scale - halves, points, points.T).sub(halves.T).exp()
        factor = torch.linalg.cholesky(kernel + self.log_noise.exp().expand(len(points)).diag())
        return values * torch.cholesky_solve(values, factor) / 2 + factor.diagonal().log()[:, None]


def _gaussian_process(small: bool) -> Program:
    points = torch.randn(256 if small else 16384, 8)
    values = points.sin().sum(1, keepdim=True) + torch.randn(len(points), 1) / 4
    return Program(
        GaussianProcess(8),
        (points, values),
        forward=lambda m, *x: m(*x),
        mode="train",
        loss=lambda y, *_: y.mean(),
    )


def _randomised_svd(small: bool) -> Program:
    """Build a randomised SVD of rank 256, of a 60000x4096 matrix whose columns fade."""

    def approximate(_: nn.Module, a: Tensor, probes: Tensor) -> Tensor:
        """Do as `torch.svd_lowrank`, with probes that float64 can share, and rebuild 16 rows."""
        q = torch.linalg.qr(a @ probes).Q
        for _step in range(2):
            q = torch.linalg.qr(a @ torch.linalg.qr(a.T @ q).Q).Q
        u, s, vh = torch.linalg.svd(q.T @ a, full_matrices=False)
        return ((q @ u)[:16] * s) @ vh

    rows, columns = (1200, 320) if small else (60_000, 4096)
    a = torch.randn(rows, columns) / torch.arange(1, columns + 1) ** 0.5
    return Program(nn.Identity(), (a, torch.randn(columns, 256)), approximate)


def _swin(small: bool) -> Program:
    """Build a training step of Swin-S on 32 images."""
    import timm

    count, sizes = (1, {"depths": (1, 1), "num_heads": (3, 6), "img_size": 56}) if small else (32, {})
    model, side = timm.create_model("swin_small_patch4_window7_224", **sizes), 56 if small else 224
    inputs = torch.randn(count, 3, side, side), torch.randint(1000, (count,))
    return classifier_training(model, inputs)


def _mobilenet(small: bool) -> Program:
    """Build MobileNetV2's inference on one image, where no call is large enough to gain."""
    import timm

    model, side = timm.create_model("mobilenetv2_100"), 64 if small else 224
    # With the statistics that it starts with, its activations would fade to nothing.
    for each in model.modules():
        each.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, side, side))
    return Program(model, (torch.randn(1, 3, side, side),), forward=lambda m, x: m(x))


def _fine_tuning(small: bool) -> Program:
    return replace(
        _language_training(_gpt2(12, 768, small), (2, 64) if small else (4, 256)), autocast=not small
    )


def _decoder(small: bool) -> Program:
    latents = torch.randn(1, 4, 2, 2) if small else torch.randn(4, 4, 64, 64)
    return Program(
        networks.decoder(32 if small else 128), (latents,), forward=lambda m, x: m(x), parts=len(latents)
    )


def _unet(small: bool) -> Program:
    side, width = (16, 4) if small else (96, 32)
    inputs = torch.randn(2, 1, side, side, side), torch.randint(4, (2, side, side, side))
    return classifier_training(networks.UNet(width, classes=4), inputs, parts=2)


MODELS = {
    "gpt2": Model("GPT-2 medium, 8x1024 tokens, training", _gpt2_training, "transformers"),
    "vit": Model("ViT-B/16, batch 128, training", _vit, "timm"),
    "llama": Model("Llama-style, 4 layers, grouped heads, 2x4096 tokens, training", _llama, "transformers"),
    "experts": Model(
        "Qwen3-style mixture of 32 experts, 4 layers, 8x1024 tokens, training", _experts, "transformers"
    ),
    "upcast-head": Model(
        "GPT-2 small in bfloat16 with a float32 head of 65,536 words, 16x1024 tokens, training",
        _upcast_head,
        "transformers",
    ),
    "decoder": Model("a diffusion autoencoder's decoder, 4 images of 512x512, inference", _decoder),
    "unet": Model("3D U-Net of 32 to 256 channels, 2 volumes of 96³, training", _unet),
    "resnet": Model("ResNet-34, batch 128, training", partial(layers.classifier, "resnet34", 128), "timm"),
    "pairformer": Model(
        "Pairformer block, 384 tokens, 128 channels, inference", partial(_pairformer, "infer")
    ),
    "pairformer-training": Model("the same block, training", partial(_pairformer, "train")),
    "newton-schulz": Model("Newton-Schulz orthogonalisation of 4096x4096", _newton_schulz),
    "cdist": Model("cdist of 16384 by 65536 points in 768 dimensions", _cdist),
    "gaussian-process": Model(
        "a Gaussian process on 16384 points, likelihood and gradient", _gaussian_process
    ),
    "randomised-svd": Model("a randomised SVD of 60000x4096, to rank 256", _randomised_svd),
    "graphsage": Model("GraphSAGE of width 512, about 40,000 nodes, training", varying.graphsage),
    "bert": Model(
        "BERT base, 12,000 tokens in lengths of 128 to 512, training", varying.bert, "transformers"
    ),
    "swin": Model("Swin-S, batch 32, training", _swin, "timm"),
    "bfloat16": Model(
        "GPT-2 small in bfloat16 autocast, 4x256 tokens, training", _fine_tuning, "transformers"
    ),
    "mobilenet": Model("MobileNetV2, batch 1, inference", _mobilenet, "timm"),
    "decoding": Model("GPT-2 small, decoding 32 tokens one at a time", _gpt2_decoding, "transformers"),
    **layers.MODELS,
}
