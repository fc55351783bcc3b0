"""Pictures and videos, as people have them, to resized uint8 frames and on to embeddings."""

from fusedvit.media.containers import CONTAINER_SUFFIXES, Member, count_members, members
from fusedvit.media.pictures import IMAGE_SUFFIXES
from fusedvit.media.pipeline import batches, encode, encode_prepared, prefetch
from fusedvit.media.prepare import Prepared, prepare_image, prepare_video
from fusedvit.media.settings import DEFAULT_DPI, SETTINGS_FILES, ImageSettings, Preprocessing, VideoSettings
from fusedvit.media.videos import VIDEO_SUFFIXES

__all__ = [
    "CONTAINER_SUFFIXES",
    "DEFAULT_DPI",
    "IMAGE_SUFFIXES",
    "SETTINGS_FILES",
    "VIDEO_SUFFIXES",
    "ImageSettings",
    "Member",
    "Prepared",
    "Preprocessing",
    "VideoSettings",
    "batches",
    "count_members",
    "encode",
    "encode_prepared",
    "members",
    "prefetch",
    "prepare_image",
    "prepare_video",
]
