# docker build -f docker/Dockerfile --target nvidia -t tensorwire:0.1.0-nvidia .
# The targets are cpu, amd, intel and nvidia. AMD's needs --build-arg BASE=debian:13-slim.
ARG BASE=debian:12-slim

FROM ${BASE} AS python
RUN apt-get update && apt-get install --yes --no-install-recommends python3 && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip python3-venv ca-certificates
RUN python3 -m venv --without-pip /opt/tensorwire
ENV PIP_PYTHON=/opt/tensorwire/bin/python PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY docker/constraints.txt .
# Behind a proxy that re-signs TLS, pass its certificates: --secret id=ca,src=FILE
RUN --mount=type=secret,id=ca [ ! -s /run/secrets/ca ] || export PIP_CERT=/run/secrets/ca; \
    pip install --no-deps --only-binary :all: --requirement constraints.txt
COPY . .
# Add `distributed` for training on several GPUs.
ARG EXTRAS=generation,onnx
RUN --mount=type=secret,id=ca [ ! -s /run/secrets/ca ] || export PIP_CERT=/run/secrets/ca; \
    pip install --constraint constraints.txt ".[$EXTRAS]"

FROM python AS cpu
RUN useradd --uid 10001 --user-group --no-log-init --create-home --skel /dev/null --home-dir /var/lib/tensorwire tensorwire
COPY --from=build /opt/tensorwire /opt/tensorwire
COPY docker/healthcheck.py /opt/tensorwire/
# Drivers keep their compiled kernels under HOME. All that is written goes there or to /tmp.
ENV PATH=/opt/tensorwire/bin:$PATH \
    HOME=/var/lib/tensorwire \
    TENSORWIRE_STATE_DIR=/var/lib/tensorwire/sessions \
    TENSORWIRE_HOST=::
USER 10001:10001
WORKDIR /var/lib/tensorwire
VOLUME /var/lib/tensorwire
# The second port is for gRPC, which TENSORWIRE_GRPC_PORT=8471 turns on.
EXPOSE 8470 8471
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["python", "-I", "/opt/tensorwire/healthcheck.py"]
ENTRYPOINT ["tensorwire"]
CMD ["serve"]

FROM cpu AS amd
USER root
RUN apt-get update \
    && { apt-cache show rocm-opencl-icd >/dev/null || { echo "Debian 12 lacks ROCm: use BASE=debian:13-slim"; false; }; } \
    && apt-get install --yes --no-install-recommends rocm-opencl-icd && rm -rf /var/lib/apt/lists/*
USER 10001:10001

FROM cpu AS intel
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends intel-opencl-icd && rm -rf /var/lib/apt/lists/*
USER 10001:10001

# The Container Toolkit mounts the host's driver, but not always the file that names it to OpenCL.
# NVIDIA_VISIBLE_DEVICES stays unset: with `all`, a pod that asked for no GPU would see every one.
FROM cpu AS nvidia
USER root
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 >/etc/OpenCL/vendors/nvidia.icd
# Some clusters, such as GKE, mount the driver at /usr/local/nvidia instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
