# Built from the directory that `prm launch --jobset` writes, which sets PYTHON_VERSION.
ARG PYTHON_VERSION
FROM python:${PYTHON_VERSION}-slim
WORKDIR /opt/prm
COPY . .
RUN UV_NO_CACHE=1 bash prm/launch/setup.sh
ENV PATH=/opt/prm/.venv/bin:$PATH PYTHONUNBUFFERED=1
