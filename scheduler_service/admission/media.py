"""A request's multimodal inputs, in the form that the engine needs."""

from dataclasses import dataclass

from octavo_api.v1 import worker_pb2


@dataclass(frozen=True)
class Media:
    """This is built off the event loop, because it takes hashing megabytes."""

    # These are extra block hash keys, by position in the prompt.
    extra_keys: dict[int, bytes]
    attachment: worker_pb2.AttachRequest
    # This is the field of the same name in SequenceOptions.
    image_pieces: bytes = b""
    # The worker holds this many bytes of resized images until the request ends.
    num_pixel_bytes: int = 0
    # This is the field of the same name in Sequence.
    whole_spans: tuple[range, ...] = ()
