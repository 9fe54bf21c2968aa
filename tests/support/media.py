"""Pictures, clips and sounds made on the spot."""

import io
import wave

import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 40)):
    """Noise with a tint of its own, so that two differ also after a tower has averaged them."""
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(0, 96, (size[1], size[0], 3), np.uint8) + rng.integers(0, 160, 3, np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def clip(frames, rate=10, stamps=None, format="matroska", codec="ffv1", rotation=0, options=None):
    """`stamps` are the frames' times in units of 1 / rate."""
    import av  # here, as GPU machines may lack it

    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        stream.width, stream.height = frames[0].size
        for stamp, image in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def noise_clip(seed=0, frames=20):
    return clip([picture(seed + number) for number in range(frames)])


def tones(seed=0, seconds=1, rate=16000):
    """A new note each fifth of a second, over noise. The samples are exact in 16 bits."""
    rng, count = np.random.default_rng(int(seed * 100)), round(seconds * rate)
    pitches = rng.uniform(200, 3000, count * 5 // rate + 1).repeat(rate // 5)[:count]
    samples = 8000 * np.sin(2 * np.pi * pitches.cumsum() / rate) + rng.normal(0, 300, count)
    return (np.rint(samples) / 2**15).astype(np.float32)


def wav(samples, rate=16000):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 2**15).astype("<i2").tobytes())
    return buffer.getvalue()
