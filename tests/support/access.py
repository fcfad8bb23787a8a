"""Keys, certificates, and a call to any RPC."""

import subprocess

import grpc
from grpc_reflection.v1alpha import reflection_pb2

REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


def make_certificate(folder, name, names=None, authority=None):
    """Returns the settings that show it. With no authority it signs itself, and can sign others."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-days", "2", "-subj", f"/CN={name}", "-out", cert, "-keyout", key]
    if authority:
        command += ["-CA", authority["tls_cert"], "-CAkey", authority["tls_key"]]
        command += ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={names}"]
    else:
        command += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(command, check=True, capture_output=True)
    return {"tls_cert": str(cert), "tls_key": str(key)}


def outcome(channel, method):
    """The status of a call with an empty message, or OK once it has answered."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    call = channel.stream_stream(path)(iter([b""]), timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return grpc.StatusCode.OK
