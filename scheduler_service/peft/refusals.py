"""The errors that registering or looking up an adapter can raise."""

import errno
from pathlib import Path

import grpc

from octavo_api.errors import OctavoError

SHOWN_DIGEST_CHARS = 12
_MAX_SUBJECT_CHARS = 160
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def refuse(subject: str, problem: str) -> OctavoError:
    """`subject` is the file, config field or tensor at fault."""
    # The caller chose the subject, so it may be huge or impossible to encode in a status.
    shown = subject[:_MAX_SUBJECT_CHARS].encode(errors="replace").decode()
    return OctavoError(grpc.StatusCode.INVALID_ARGUMENT, f"{shown}: {problem}", "files")


def never_fits(problem: str) -> OctavoError:
    return OctavoError(
        grpc.StatusCode.RESOURCE_EXHAUSTED, f"the adapter can never fit: {problem}", "lora"
    )


def unknown_name(name: str, field: str) -> OctavoError:
    return OctavoError(
        grpc.StatusCode.NOT_FOUND, f"no adapter is named {name[:_MAX_SUBJECT_CHARS]!r}", field
    )


def unknown_version(name: str, digest: str) -> OctavoError:
    """Every cause gets the same message, so that it reveals nothing of other tenants' adapters."""
    message = (
        f"no adapter is named {name[:_MAX_SUBJECT_CHARS]!r} with digest {digest}. "
        "A version that was replaced or removed is kept only for a while"
    )
    return OctavoError(grpc.StatusCode.NOT_FOUND, message, "lora")


def ambiguous_digest(prefix: str, digests: list[str], field: str) -> OctavoError:
    shown = ", ".join(digest[:SHOWN_DIGEST_CHARS] for digest in digests)
    return OctavoError.invalid(field, f"more than one version starts with {prefix!r}: {shown}")


def not_managed(name: str) -> OctavoError:
    message = f"{name!r} is not one of the tenant's own adapters, so changing it needs admin_keys"
    return OctavoError(grpc.StatusCode.PERMISSION_DENIED, message)


def over_tenant_quota(limit_name: str, limit: int) -> OctavoError:
    message = (
        f"the tenant's adapters would exceed its {limit_name} of {limit}. "
        "Remove adapters, or ask for a higher limit"
    )
    return OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, limit_name)


def damaged_name(name: str) -> OctavoError:
    message = (
        f"the record of the adapter {name!r} is damaged, so its version and owners are unknown. "
        "Restore the record, add the adapter again with --tenant or --public, or remove it"
    )
    return OctavoError(grpc.StatusCode.DATA_LOSS, message, "lora")


def another_models_store(root: Path, owner: str, served: str) -> OctavoError:
    message = (
        f"the adapter store {root} belongs to the model {owner}, not to {served}. Give each model "
        "its own --state-dir or, if this one is a revision or a quantisation of that one, give "
        f"--adapter-base {owner}"
    )
    return OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message)


def other_weights_in_folder(root: Path, folder: str, name: str) -> OctavoError:
    message = (
        f"the adapters in {root} were added while {folder} held other weights. If these are a "
        f"revision or a quantisation of those, give --adapter-base {name}. If they are another "
        "model, give it its own --state-dir"
    )
    return OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL_DISK


def disk_failure(error: OSError) -> OctavoError:
    if error.errno == errno.EBUSY:
        message = f"the adapter store is busy: {error.strerror}"
        return OctavoError(grpc.StatusCode.UNAVAILABLE, message)
    if is_disk_full(error):
        code, state = grpc.StatusCode.RESOURCE_EXHAUSTED, "is full"
    elif error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        code, state = grpc.StatusCode.FAILED_PRECONDITION, "is read-only"
    else:
        code, state = grpc.StatusCode.INTERNAL, "failed"
    return OctavoError(code, f"the adapter store's disk {state}: {error.strerror}")
