# UNTESTED: this image has never been built or run.
#
#   make package && docker build -f deploy/Dockerfile -t keel build
#
# The package holds the GPU kernels. NVIDIA's container runtime supplies the driver; an AMD GPU
# needs a base image that has ROCm's HIP runtime.
ARG BASE=debian:12-slim
FROM ${BASE}

COPY keel*.deb /tmp/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends /tmp/keel*.deb \
    && rm -rf /tmp/keel*.deb /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /cache

ENV HF_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute
USER 10001:10001
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["keel", "serve", "--host", "0.0.0.0"]
