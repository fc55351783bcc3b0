"""Pictures and videos, as people have them, to resized uint8 frames and on to embeddings."""

from fusedvit.media.pictures import IMAGE_SUFFIXES
from fusedvit.media.pipeline import batches, encode, encode_prepared, prefetch
from fusedvit.media.prepare import Prepared, prepare_image, prepare_video
from fusedvit.media.settings import SETTINGS_FILES, ImageSettings, Preprocessing, VideoSettings
from fusedvit.media.videos import VIDEO_SUFFIXES

__all__ = [
    "IMAGE_SUFFIXES",
    "SETTINGS_FILES",
    "VIDEO_SUFFIXES",
    "ImageSettings",
    "Prepared",
    "Preprocessing",
    "VideoSettings",
    "batches",
    "encode",
    "encode_prepared",
    "prefetch",
    "prepare_image",
    "prepare_video",
]
