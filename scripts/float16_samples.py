"""Real inputs for the models of float16_models.py: four samples, and three that are held out.

The text is our own. The images are photographs that scikit-image ships, and the sound is our
sentences as espeak-ng speaks them. The last of the four samples is a batch of two.
"""

import io
import subprocess
import wave
from typing import Any

import numpy as np

SENTENCES = {
    "samples": [
        ["The kettle is boiling."],
        ["Why did the last train to the coast leave twenty minutes early on Sunday?"],
        [
            "After three dry summers the orchard gave so few apples that the family sold the "
            "press, planted almonds on the southern slope, and waited to see what the rain "
            "would do."
        ],
        ["Close the window, please.", "Our invoice of 14 March, for $2,350, has not been paid."],
    ],
    "held-out": [
        ["Nobody answered the door."],
        ["The surgeon explained that the knee would need about six weeks of rest!"],
        [
            "When the library moved across the river in 1987, volunteers passed every book from "
            "hand to hand over the bridge, and only a single atlas fell into the water."
        ],
    ],
}
PHOTOGRAPHS = {
    "samples": [["astronaut"], ["coffee"], ["camera"], ["brick", "coins"]],
    "held-out": [["chelsea"], ["rocket"], ["hubble_deep_field"]],
}


def text(repository: str, part: str) -> list[Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer(batch, padding=True, return_tensors="np") for batch in SENTENCES[part]]


def images(repository: str, part: str) -> list[Any]:
    import PIL.Image
    import skimage.data
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(repository)
    samples = []
    for names in PHOTOGRAPHS[part]:
        batch = [PIL.Image.fromarray(getattr(skimage.data, name)()) for name in names]
        samples.append(processor(batch, return_tensors="np"))
    return samples


def speech(repository: str, part: str) -> list[Any]:
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(repository)
    rate = extractor.sampling_rate
    samples = []
    for sentences in SENTENCES[part]:
        batch = [spoken(sentence, rate) for sentence in sentences]
        samples.append(extractor(batch, sampling_rate=rate, return_tensors="np"))
    return samples


def spoken(sentence: str, rate: int) -> Any:
    import scipy.signal

    said = subprocess.run(["espeak-ng", "--stdout", sentence], check=True, capture_output=True)
    with wave.open(io.BytesIO(said.stdout)) as recording:
        sound = np.frombuffer(recording.readframes(recording.getnframes()), np.int16)
        return scipy.signal.resample_poly(sound / 2**15, rate, recording.getframerate())
