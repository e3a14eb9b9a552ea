"""The KServe v2 protocol over gRPC. Only a server that has a `grpc_port` imports this package."""
