import numpy as np
import tifffile
from PIL import Image


def write_pyramid(path, image, microns=None):
    """A tiled TIFF of two levels. With `microns` it has an Aperio header, and OpenSlide reads it as SVS."""
    description = microns and f"Aperio Image Library v12\n{image.shape[1]}x{image.shape[0]}|MPP = {microns}"
    options = {"tile": (256, 256), "compression": "zlib", "photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, description=description, **options)
        tiff.write(np.array(Image.fromarray(image).reduce(4)), subfiletype=0 if microns else 1, **options)
    return path


def write_z_stack(path, planes, **options):
    """An SVS in Aperio's page order: the levels of each plane consecutively, with a thumbnail as the second page."""
    options = {"tile": (64, 64), "compression": "zlib", "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path) as tiff:
        for index, plane in enumerate(planes):
            description = f"Aperio Image Library v12\n{plane.shape[1]}x{plane.shape[0]}|MPP = 0.25|OffsetZ = {index}"
            tiff.write(plane, description=description, **options)
            if index == 0:
                tiff.write(plane[::8, ::8], metadata=None)
            tiff.write(np.array(Image.fromarray(plane).reduce(4)), description=description, **options)
    return path
