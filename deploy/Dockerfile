# From the repository's root: docker build -f deploy/Dockerfile -t dcq-dask .
ARG BASE=python:3.12-slim
FROM ${BASE}
COPY pyproject.toml README.md /src/
COPY dcq_dask /src/dcq_dask
RUN python3 -m venv /opt/dcq && /opt/dcq/bin/pip install --no-cache-dir "/src[s3]"
COPY deploy/node.sh /opt/dcq/bin/dcq-node
# Any user id works: whatever is written goes under /tmp.
ENV PATH=/opt/dcq/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/kernels
USER 1000
WORKDIR /tmp
CMD ["dcq", "--help"]
