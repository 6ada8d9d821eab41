"""A client of the Container Runtime Interface, the protocol in which kubelet talks to containerd."""

import functools
import subprocess
import sys

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.support.needs import lab_dir


class CriError(AssertionError):
    """The text is the runtime's."""


@functools.cache
def _methods():
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-o/dev/stdout", "cri.proto"]
    compiled = subprocess.check_output(protoc, cwd=lab_dir() / "containerd")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(compiled).file[0])
    services = pool.FindFileByName("cri.proto").services_by_name.values()
    return {method.name: method for service in services for method in service.methods}


def call(socket_path, name, **fields):
    """A connection for each call, so that a restart of the runtime leaves nothing to reconnect."""
    method = _methods()[name]
    request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    with grpc.insecure_channel(f"unix:{socket_path}", [("grpc.default_authority", "localhost")]) as channel:
        remote = channel.unary_unary(f"/{method.containing_service.full_name}/{name}")
        try:
            return response.FromString(remote(request(**fields).SerializeToString(), timeout=60))
        except grpc.RpcError as error:
            raise CriError(error.details()) from None
