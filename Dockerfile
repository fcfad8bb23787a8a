# One image for every service. PyPI's torch runs with or without a GPU.
FROM python:3.12-slim

# Triton compiles a C launcher for each kernel at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

# The dependencies have a layer of their own, so a change of source does not fetch torch again.
COPY pyproject.toml .
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt \
    && pip install --requirement requirements.txt
COPY . .
RUN pip install --no-deps .

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 1000 octavo \
    && install --directory --owner octavo --group octavo /cache /state
USER octavo
WORKDIR /home/octavo
# With this host, a service starts only with credentials or OCTAVO_ALLOW_UNAUTHENTICATED=true.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton OCTAVO_HOST=0.0.0.0 \
    OCTAVO_STATE_DIR=/state

EXPOSE 8000 50051
# The start period allows for the download of a large model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD python /src/deploy/health_check.py "127.0.0.1:${OCTAVO_PORT:-50051}"
ENTRYPOINT ["octavo"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct"]
