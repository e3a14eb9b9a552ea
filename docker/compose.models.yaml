# Give it after compose.yaml, to serve the models in the folder MODELS by REST and gRPC.
services:
  tensorwire:
    environment:
      TENSORWIRE_MODELS: /models
      TENSORWIRE_GRPC_PORT: 8471
    ports: ["8471:8471"]
    volumes:
      - type: bind
        source: ${MODELS:?set it to the absolute path of a folder of models}
        target: /models
        read_only: true
