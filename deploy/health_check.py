"""Exits with 0 if the scheduler or worker at the given HOST:PORT is serving.

It needs no key, and takes TLS from the OCTAVO_TLS_* variables.
"""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from octavo_api.rpc.channels import Credentials, open_channel

with open_channel(sys.argv[1], Credentials.from_environment()) as channel:
    try:
        response = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=5
        )
    except grpc.RpcError as error:
        sys.exit(error.details())
if response.status != health_pb2.HealthCheckResponse.SERVING:
    sys.exit("not serving")
