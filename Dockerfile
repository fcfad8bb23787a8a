# One image for every service. It runs with or without a GPU.

# Any Debian image that has Python 3.11 or newer, with its headers and its venv module.
ARG BASE=python:3.12-slim

# This is empty unless `--build-context wheels=FOLDER` supplies wheels, which pip then considers.
FROM scratch AS wheels

# The list has a stage of its own, so that other edits to pyproject.toml install nothing again.
FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python3 -c "import tomllib; \
project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['media'], sep='\n')" \
    > /requirements.txt

FROM ${BASE} AS dependencies
# Triton compiles a C launcher for each kernel at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/octavo
ENV PATH=/opt/octavo/bin:$PATH PIP_NO_CACHE_DIR=1
# PyPI's torch is built for CUDA 13. PyTorch's own indexes have builds for CUDA 12 and for CPUs.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX_URL=
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip install --find-links /wheels ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"
COPY --from=requirements /requirements.txt /src/
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip install --find-links /wheels --requirement /src/requirements.txt "$TORCH"

FROM dependencies
COPY . /src
# A new volume takes the owner of the folder that it is mounted on.
RUN pip install --no-deps /src \
    && useradd --create-home --uid 1000 octavo \
    && install --directory --owner octavo --group octavo /cache /state
# Kubernetes can enforce runAsNonRoot only for a numeric user.
USER 1000:1000
WORKDIR /home/octavo
# GKE mounts the NVIDIA driver here, and leaves it to the image to find it.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# With this host, a service starts only with credentials or OCTAVO_ALLOW_UNAUTHENTICATED=true.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton OCTAVO_HOST=0.0.0.0 \
    OCTAVO_STATE_DIR=/state

EXPOSE 8000 50051
# The start period allows for the download of a large model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD python /src/deploy/health_check.py "127.0.0.1:${OCTAVO_PORT:-50051}"
ENTRYPOINT ["octavo"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct"]
