"""What a request's images, placed embeddings and rotations come to."""

from dataclasses import dataclass

from octavo_api.v1 import worker_pb2


@dataclass(frozen=True)
class Media:
    """Made on a tokeniser's thread, since it takes hashing megabytes."""

    marks: dict[int, bytes]  # as `block_hashes` takes them
    attachment: worker_pb2.AttachRequest
    image_pieces: bytes = b""  # as in SequenceOptions
    num_pixel_bytes: int = 0  # that the worker holds for as long as it has the request
