# From the root of a checkout:
#
#   docker build -f examples/cluster/Dockerfile -t your-image .
FROM debian:12
WORKDIR /ringmend
COPY . .
RUN scripts/setup demo \
 && apt-get install -y --no-install-recommends python3-dev python3-venv \
 && python3 -m venv /venv \
 && /venv/bin/pip install --no-cache-dir '.[torch]' \
 && rm -rf build-wheel ~/.cache /var/lib/apt/lists/*
ENV PATH=/venv/bin:$PATH
