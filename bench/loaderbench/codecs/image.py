"""JPEG, PNG and WebP to uint8 ``[C, H, W]``, upright by their EXIF tag."""

import io
from typing import Any

import numpy as np

from loaderbench.codecs.base import Codec, Encoded
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import Refused, check_size
from loaderbench.observer import current


def _plain(image: Any) -> Any:
    """An image as grey or RGB, with its alpha if it has one."""
    if image.mode in ("L", "LA", "RGB", "RGBA"):
        return image
    if image.mode == "1":
        return image.convert("L")
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


class ImageCodec(Codec):
    kind = "image"
    suffixes = (".jpg", ".jpeg", ".png", ".webp")

    def decode(self, file: Encoded, options: Options) -> Array:
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            image = Image.open(io.BytesIO(file.content), formats=("JPEG", "PNG", "WEBP"))
        except UnidentifiedImageError:
            raise Refused("it is not a JPEG, PNG or WebP image") from None
        except Image.DecompressionBombError as error:
            raise Refused(f"Pillow finds it too large ({error})") from None
        check_size(image.width * image.height * len(image.getbands()), options.max_sample_bytes)
        ImageOps.exif_transpose(image, in_place=True)
        current.tally.files.library += 1
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
            return np.asarray(np.asarray(image)[None] >> 8, np.uint8)
        # Pillow separates the channels several times faster than a transposing copy does.
        planes = b"".join(plane.tobytes() for plane in _plain(image).split())
        return np.frombuffer(planes, np.uint8).reshape(-1, image.height, image.width)

    def count(self, annotation: str, value: Any) -> None:
        channels = current.tally.files.image_channels
        channels[annotation] = channels.get(annotation, 0) | 1 << len(value)

    def encode(self, value: Any) -> Encoded:
        from PIL import Image

        content, pixels = io.BytesIO(), np.asarray(value).transpose(1, 2, 0)
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(content, "PNG")
        return Encoded(content.getvalue(), ".png")


CODEC = ImageCodec()
