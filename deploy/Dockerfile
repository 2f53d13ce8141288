# docker build --file deploy/Dockerfile --target cpu --tag reprise .    (or --target cuda)
FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/reprise && /opt/reprise/bin/pip install --no-cache-dir "/source[valkey]"

FROM build AS build-cuda
RUN /opt/reprise/bin/pip install --no-cache-dir "/source[valkey,cuda]"

FROM python:3.12-slim AS base
RUN useradd --uid 1000 --create-home --home-dir /data reprise
# Models, compiled GPU kernels and prefixes are all kept under HOME.
ENV PATH=/opt/reprise/bin:$PATH HOME=/data
VOLUME /data
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --start-period=30m \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["reprise", "serve", "--host", "0.0.0.0", "--cache-dir", "/data/prefixes", "--exit-on-failure"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]

FROM base AS cuda
# Triton compiles its launchers in C. CUDA's libraries come with PyTorch, and the driver from the host.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
  && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/reprise /opt/reprise
USER 1000

FROM base AS cpu
COPY --from=build /opt/reprise /opt/reprise
USER 1000
