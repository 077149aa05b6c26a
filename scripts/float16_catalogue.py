"""The models of float16_models.py: where each comes from, and what its conversion must reach."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import float16_metrics as metrics
import float16_samples as samples
from exports import IMAGE
from float16_exports import encoder, from_wheel, piper_voice, with_optimum


class Aim(NamedTuple):
    """The least shares in float16, and the largest size as a share of the original's."""

    weights: float = 0
    matmuls: float = 0
    size: float = float("inf")


class Published(NamedTuple):
    origin: str
    """A repository of Hugging Face, or a requirement for pip."""
    write: Callable[[str, Path], None] = encoder
    inputs: Callable[[str, str], list[samples.Feeds]] = samples.text
    metric: Callable[[list[metrics.Run]], metrics.Score] = metrics.cosine
    aim: Aim = Aim(matmuls=0.9, size=0.6)
    options: dict[str, Any] = {}  # noqa: RUF012
    """Further keywords for lnfuse."""
    opset: int | None = None
    """What lnfuse's check needs to fuse the model's norms."""


ON_WEBGPU = {"provider": ["webgpu"]}
DETR = Published(
    "facebook/detr-resnet-50",
    partial(with_optimum, task="object-detection"),
    samples.scenes,
    metrics.detections,
    Aim(weights=0.5),
)
MODELS = {
    "smollm2": Published(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        partial(with_optimum, task="text-generation-with-past"),
        samples.prompts,
        metrics.perplexity,
        Aim(weights=0.95),
    ),
    "basic-pitch": Published(
        "basic-pitch==0.4.0", from_wheel, samples.music, metrics.error_on_sound, Aim(weights=0.18)
    ),
    "minilm": Published("sentence-transformers/all-MiniLM-L6-v2"),
    "t5-small": Published("google-t5/t5-small", opset=23),
    "flan-t5-small": Published("google/flan-t5-small", opset=23),
    "distilgpt2": Published("distilbert/distilgpt2"),
    "distilgpt2-left-padded": Published(
        "distilbert/distilgpt2", inputs=samples.left_padded_text, aim=Aim(weights=0.95)
    ),
    "wav2vec2": Published(
        "facebook/wav2vec2-base-960h",
        partial(with_optimum, task="automatic-speech-recognition"),
        samples.speech,
        metrics.transcripts,
        Aim(weights=0.8),
    ),
    "detr": DETR,
    "detr-compare": DETR._replace(
        aim=Aim(weights=0.9), options={"compare": metrics.detection_error}
    ),
    "piper": Published(
        "rhasspy/piper-voices", piper_voice, samples.phonemes, metrics.length, Aim(weights=0.5)
    ),
    "dinov2": Published(
        "facebook/dinov2-small",
        partial(encoder, shapes=IMAGE),
        samples.images,
        aim=Aim(),
        options=ON_WEBGPU,
    ),
    "whisper": Published(
        "openai/whisper-tiny",
        partial(encoder, shapes={"input_features": [1, 80, 3000]}),
        samples.speech,
        aim=Aim(),
        options=ON_WEBGPU,
    ),
}
