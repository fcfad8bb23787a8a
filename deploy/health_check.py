"""Exits with 0 if the scheduler or worker at the given HOST:PORT is serving."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        response = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=5
        )
    except grpc.RpcError as error:
        sys.exit(error.details())
if response.status != health_pb2.HealthCheckResponse.SERVING:
    sys.exit("not serving")
